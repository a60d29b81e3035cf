"""A model behind an HTTP API."""

import asyncio
import dataclasses
import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from coderuntime import ConfigError, __version__
from coderuntime.agent.endpoint import chat, messages, refused, responses
from coderuntime.agent.endpoint.failures import RequestFacts, RequestFailed, is_secret
from coderuntime.agent.endpoint.keys import Key, KeySource, key_variables
from coderuntime.agent.endpoint.transport import ModelExchange
from coderuntime.agent.endpoint.wire import RequestOptions
from coderuntime.agent.model import ModelError, Reply, Request
from coderuntime.api.options import one_of, positive

_WIRES = {"chat": chat.WIRE, "responses": responses.WIRE, "messages": messages.WIRE}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LONGEST_WAIT = 120
_OLLAMA_PORT = 11434
_OPENAI_HOSTS = (".openai.com", ".openai.azure.com")


class Endpoint:
    """A model at `base_url`, spoken to in `protocol`: "chat", "responses" or "messages".

    The key comes from `key` (text, or a function called for each request), `key_file`, `key_env` or the
    provider's usual variable. `timeout` is the longest silence. `extra` is merged into each request's body,
    where None removes a field. `debug` names a file that receives every raw exchange.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        protocol: str = "chat",
        dialect: str | None = None,
        effort: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        stream: bool = True,
        timeout: float = 300,
        retries: int = 3,
        key: Key | None = None,
        key_file: str | os.PathLike[str] | None = None,
        key_env: str | None = None,
        proxy: str | None = None,
        headers: Mapping[str, str] | None = None,
        extra: Mapping[str, Any] | None = None,
        debug: str | os.PathLike[str] | None = None,
    ) -> None:
        one_of("protocol", protocol, tuple(_WIRES))
        one_of("dialect", dialect, (*chat.DIALECTS, None))
        one_of("effort", effort, (*_EFFORTS, None))
        positive(max_tokens=max_tokens, timeout=timeout)
        if type(retries) is not int or retries < 0:
            raise ConfigError(f"retries must be a whole number from zero up, not {retries!r}.")
        if not model:
            raise ConfigError("The model has no name. Give the one that the endpoint knows it by.")
        if temperature is not None and protocol == "messages":
            raise ConfigError("The messages protocol takes no temperature. Leave it out.")
        if key_env and not key_env.isidentifier():
            raise ConfigError("key_env takes the name of an environment variable, not the key itself.")
        url = _address(base_url, protocol)
        # Others refuse OpenAI's newer name, or ignore it and so have no limit.
        is_openai = dialect == "openai" or url.host.endswith(_OPENAI_HOSTS)
        limit_field = "max_completion_tokens" if is_openai else "max_tokens"
        dialect = dialect or _guess_dialect(url, model)
        self.name = model
        self._url = str(url)
        self._shown = str(url.copy_with(query=None))  # Some gateways take a key in the query.
        self._protocol = protocol
        self._options = RequestOptions(model, dialect, stream, effort, max_tokens, temperature, limit_field)
        self._timeout = timeout
        self._retries = retries
        variables = (key_env,) if key_env else key_variables(url.host, protocol, dialect)
        self._keys = KeySource(key, Path(key_file).expanduser() if key_file else None, variables)
        self._proxy = _checked_proxy(proxy or None)
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._extra = dict(extra or {})
        self._debug = Path(debug) if debug else None
        self._reached = False
        self._refused = refused.RefusedPictures()

    def __repr__(self) -> str:
        return f"Endpoint({self._shown!r}, {self.name!r})"

    async def complete(self, request: Request) -> Reply:
        """Ask once, retrying what may pass. A reply that was dropped half-way is asked for afresh.

        If the server refuses a request that has pictures, it is asked once more without them.
        """
        request = self._refused.left_out(request)
        try:
            return await self._ask(request)
        except RequestFailed as failure:
            if not refused.may_be_cause(request, failure):
                raise ModelError(str(failure), overflow=failure.overflow) from None
            request.on_delta("retry", f"{failure} Asking again without the images.")
        reply = await self.complete(refused.text_only(request))
        self._refused.remember(request)
        return reply

    async def _ask(self, request: Request) -> Reply:
        options = self._options
        sent = [body := self._body(request, options)]
        retried, refreshed = 0, False
        key = await self._keys.read()
        while True:
            try:
                reply = await self._attempt(request, body, key)
                self._options = options
                return reply
            except RequestFailed as failure:
                if failure.status in (400, 422) and not failure.overflow:
                    other = chat.adapted(options, failure.said)
                    if (changed := self._body(request, other)) not in sent:
                        options, body = other, changed
                        sent.append(body)
                        continue
                if failure.status == 401 and not refreshed and (fresh := await self._keys.read()) != key:
                    key, refreshed = fresh, True
                    continue
                if not failure.retry or retried >= self._retries or refused.may_be_cause(request, failure):
                    raise
                backoff = min(0.5 * 2 ** min(retried, 4), 8) * random.uniform(0.75, 1)
                wait = backoff if failure.wait is None else failure.wait
                if wait > _LONGEST_WAIT:
                    raise ModelError(f"{failure} It asks for a wait of {wait:.0f} s.") from None
                retried += 1
                request.on_delta("retry", f"{failure} Retry {retried} of {self._retries} in {wait:.1f} s.")
                await asyncio.sleep(wait)

    def _body(self, request: Request, options: RequestOptions) -> dict[str, Any]:
        body = _WIRES[self._protocol].body(request, options) | self._extra
        return {name: value for name, value in body.items() if value is not None}

    async def _attempt(self, request: Request, body: dict[str, Any], key: str) -> Reply:
        if is_secret(key):
            request.conceal(key)
        wire = _WIRES[self._protocol]
        headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",
            "user-agent": f"coderuntime/{__version__}",
            **wire.headers,
            **({"authorization": f"Bearer {key}"} if key else {}),
            **self._headers,
        }
        attempt = RequestFacts(self._shown, self.name, self._protocol, key, str(self._keys))
        exchange = ModelExchange(attempt, self._url, headers, body, self._proxy)
        error = None
        try:
            # A server that has never answered is most likely a wrong address, which waiting won't mend.
            reader = wire.reader(request.on_delta)
            reply = await exchange.perform(reader, self._timeout, retry_connect=self._reached)
        except RequestFailed as failure:
            error = str(failure)
            raise
        finally:
            self._reached |= bool(exchange.status)
            if self._debug:
                exchange.save(self._debug, error)
        limit = self._options.max_tokens
        if self._protocol == "responses" and limit and reply.usage.output_tokens >= limit:
            return dataclasses.replace(reply, stop="length")  # llama.cpp calls these complete.
        return reply


def _address(base_url: str, protocol: str) -> httpx.URL:
    """The URL to post to, from a base given with or without /v1, or with the whole path."""
    try:
        url = httpx.URL(base_url.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:
        raise ConfigError("The base URL holds credentials. Give the key in the environment or a key file.")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 1 << 16:
        raise ConfigError(f"The base URL {base_url!r} must look like http://127.0.0.1:8080/v1.")
    suffix = _WIRES[protocol].path
    base = url.path.rstrip("/").removesuffix(suffix)
    # Anthropic's own base URLs leave the version out, under any prefix.
    if not base or (protocol == "messages" and not base.endswith("/v1")):
        base += "/v1"
    return url.copy_with(path=base + suffix, fragment=None)


def _checked_proxy(proxy: str | None) -> str | None:
    try:
        if proxy is None or httpx.URL(proxy).scheme in ("http", "https"):
            return proxy
    except httpx.InvalidURL:
        pass
    raise ConfigError("The proxy must be an http:// or https:// URL. Check --proxy.")


def _guess_dialect(url: httpx.URL, model: str) -> str:
    if url.port == _OLLAMA_PORT:
        return "ollama"
    return "deepseek" if url.host == "api.deepseek.com" or model.startswith("deepseek-") else "openai"
