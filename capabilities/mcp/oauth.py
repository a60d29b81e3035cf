"""Logging in to a remote server. The SDK runs the flow, and stores and refreshes the tokens."""

import shlex
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import httpx2
from mcp.client import oauth

from coderuntime import ConfigError
from coderuntime.folders import login_folder

_KINDS = {
    "clientId": (str,),
    "clientSecret": (str,),
    "issuer": (str,),
    "scopes": (str, list, tuple),
    "callbackPort": (int, str),
}


def http_client(url: str, **options: Any) -> httpx2.AsyncClient:
    local = httpx2.URL(url).host in ("localhost", "127.0.0.1", "::1")
    return httpx2.AsyncClient(trust_env=not local, **options)  # HTTP_PROXY would capture loopback too.


class Login:
    """One server's. `given` is the `oauth` of its entry. `on_secret` gets each token before it is used."""

    def __init__(self, url: str, given: Any = None, on_secret: Callable[[str], object] = str) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigError('oauth must be an object, such as {"clientId": "ID"}.')
        _check_keys(given or {})
        self._url, self._given, self._folder = url, given or {}, login_folder()
        self._store = _Store(self._folder, on_secret)
        if secret := self._given.get("clientSecret"):
            if not self._given.get("issuer"):
                raise ConfigError(
                    "oauth has a clientSecret, so it needs the issuer: the URL that may get it."
                )
            on_secret(secret)
        self._issuer: str | None = self._given.get("issuer")
        try:
            self._settings()
        except (TypeError, ValueError) as error:  # Only the first line: pydantic goes on to quote values.
            raise ConfigError(f"its oauth is wrong: {str(error).splitlines()[0]}") from None

    def advice(self, scopes: Sequence[str] = ()) -> str:
        plain = not self._given and "?" not in self._url and "@" not in self._url
        target = shlex.quote(self._url) if plain else "NAME --mcp-config FILE"
        more = "".join(f" --scope {shlex.quote(each)}" for each in scopes)
        return f"To log in, a person must run `coderuntime mcp login {target}{more}`"

    def remedy(self, error: BaseException) -> str:
        """What a person can do about it, if we know."""
        if isinstance(error, oauth.AuthorizationRequiredError):
            short = error.challenge is not None and error.challenge.insufficient_scope
            return self.advice(error.challenge.scopes if error.challenge and short else ())
        if type(error.__cause__) is sqlite3.DatabaseError:
            return f"The logins are damaged. A person must delete {self._folder}, and log in again"
        return ""

    def auth(self) -> oauth.UserAuth | None:
        """None until there has been a login, since the SDK would create its store just to look."""
        return self._auth(self._lookup) if self._folder.is_dir() else None

    async def log_in(
        self, open_url: Callable[[str], Awaitable[object]] | None = None, scopes: Sequence[str] = ()
    ) -> None:
        """The `scopes` are asked for as well as those that were granted before."""
        wanted = {"error": "insufficient_scope", "scope": " ".join(scopes)}
        challenge = oauth.Challenge(server_url=self._url, params=wanted) if scopes else None
        await oauth.authorize_in_browser(self._auth(self._lookup), challenge, open_url=open_url)

    async def log_out(self) -> bool:
        """Gives whether the tokens were revoked as well as deleted."""
        return await self._auth(self._lookup).delete_tokens()

    def _auth(self, lookup: oauth.ServerSettingsLookup | None) -> oauth.UserAuth:
        """It has no handler, so a request that needs a login fails, and no call ever opens a browser."""
        factory = partial(http_client, self._url)
        app = oauth.OAuthApp(
            "coderuntime", store=self._store, server_settings=lookup, http_client_factory=factory
        )
        return app.auth(self._url, user_id="local")

    async def _lookup(self, _: oauth.AuthContext) -> oauth.ServerSettings:
        if self._given.get("clientId") and not self._issuer:
            self._issuer = (await self._auth(None).discover()).authorization_server.issuer
        return self._settings()

    def _settings(self) -> oauth.ServerSettings:
        id, scopes, port = map(self._given.get, ("clientId", "scopes", "callbackPort"))
        if port and not 0 < int(port) < 1 << 16:
            raise ValueError("callbackPort must be from 1 to 65535.")
        client = None
        if id and self._issuer:
            secret = self._given.get("clientSecret")
            client = oauth.RegisteredClient(issuer=self._issuer, client_id=id, client_secret=secret)
        return oauth.ServerSettings(
            client=client,
            issuer=self._given.get("issuer"),
            scopes=scopes.split() if isinstance(scopes, str) else scopes,
            redirect_uri=f"http://localhost:{int(port)}/callback" if port else None,
            allow_fixed_redirect_uri=bool(port),
        )


def _check_keys(given: Mapping[str, Any]) -> None:
    """Other programs have keys of their own in the same file, so only another spelling of ours is refused."""
    spellings = {name.lower(): name for name in _KINDS} | {"scope": "scopes"}
    for key, value in given.items():
        if (name := spellings.get(str(key).lower().replace("_", "").replace("-", ""), key)) != key:
            raise ConfigError(f"its oauth is wrong: write {name}, not {key}.")
        if key in _KINDS and value is not None and type(value) not in _KINDS[key]:
            raise ConfigError(f"its oauth is wrong: {key} can't be a value of type {type(value).__name__}.")


class _Store(oauth.FileOAuthStore):
    def __init__(self, folder: Any, on_secret: Callable[[str], object]) -> None:
        super().__init__(folder, encryption_key=None)
        self._on_secret = on_secret

    async def get(self, key: oauth.StoreKey) -> str | None:
        self._report(key, value := await super().get(key))
        return value

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._report(key, value)
        return await super().compare_and_set(key, expected, value, ttl)

    def _report(self, key: oauth.StoreKey, value: str | None) -> None:
        if (
            key.kind == "tokens"
            and value
            and (tokens := oauth.StoredTokens.model_validate_json(value).tokens)
        ):
            for token in filter(None, (tokens.access_token, tokens.refresh_token)):
                self._on_secret(token)
