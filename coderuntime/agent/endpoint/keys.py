"""Where an endpoint's key comes from."""

import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from coderuntime import ConfigError
from coderuntime.agent.model import ModelError
from coderuntime.api.awaiting import call
from coderuntime.text import read_text

Key = str | Callable[[], str | Awaitable[str]]

# A provider with a variable of its own is never sent another provider's key.
_PROVIDERS = {
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "api.openai.com": "OPENAI_API_KEY",
    "api.together.xyz": "TOGETHER_API_KEY",
    "api.x.ai": "XAI_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}


def key_variables(host: str, protocol: str, dialect: str) -> tuple[str, ...]:
    """The environment variables to try for an endpoint, in order."""
    if host in _PROVIDERS:
        return (_PROVIDERS[host],)
    if protocol == "messages":
        return ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    return ("DEEPSEEK_API_KEY", "OPENAI_API_KEY") if dialect == "deepseek" else ("OPENAI_API_KEY",)


@dataclass(frozen=True, slots=True)
class KeySource:
    """Read afresh for every request, so that a rotated key takes effect."""

    given: Key | None = field(repr=False)
    file: Path | None
    variables: tuple[str, ...]

    def __str__(self) -> str:
        if self.given is not None:
            return "the key= argument"
        return str(self.file or next(filter(os.environ.get, self.variables), self.variables[0]))

    async def read(self) -> str:
        """The key, or nothing: local servers need none."""
        key = (await self._fetch()).strip()
        if not key.isascii() or not key.isprintable() or " " in key:
            raise ModelError(f"The key from {self} holds spaces or odd characters. Give the key alone.")
        return key

    async def _fetch(self) -> str:
        if callable(self.given):
            try:
                key = await call(self.given)
            except Exception as error:  # Its text may hold a secret.
                raise ModelError(f"The key= function raised {type(error).__name__}. Mend it.") from error
            if not isinstance(key, str):
                raise ModelError(f"The key= function returned {type(key).__name__}. It must return text.")
            return key
        if self.given is not None:
            return self.given
        if self.file:
            try:
                return _key_in(read_text(self.file), self.variables)
            except ConfigError as error:
                raise ModelError(f"No key: {error}") from None
        return os.environ.get(str(self), "")


def _key_in(text: str, variables: tuple[str, ...]) -> str:
    """A credentials file holds the key alone, or lines of NAME=value as in a .env file."""
    for name in variables:
        if line := re.search(rf"""^\s*(?:export )?{name} *= *["']?([^\s"']*)""", text, re.MULTILINE):
            return line[1]
    if re.search(r"(KEY|TOKEN) *= *[^=\s]", text):
        raise ConfigError(f"the key file sets no {variables[0]}. Add it, or name another in --api-key-env.")
    return text
