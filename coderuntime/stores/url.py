"""A database's URL, which never shows its password.

It is taken apart here and not by libpq, whose errors quote the URL.
"""

import copy
import math
import os
import re
from typing import Self
from urllib.parse import unquote

from coderuntime.core.errors import ConfigError

_MEANT_AS_URL = r"\s*([A-Za-z][\w+.-]*://|(?i:postgres(ql)?):/|(\w+=\S*\s+)+(dbname|password)=)"
_SCHEME = r"(?i)postgres(?:ql)?(?:\+\w+)?://"  # SQLAlchemy's form names a driver.
_QUERY = r"\?(?=[a-z_]+=)"
_HOST = r"(?:\[[\w:.%]+\]|[\w.%~-]*)(?::\d{1,5})?"
_PLACE = rf"({_HOST}(?:,{_HOST})*)(?:/([^/?]*)(?:/([\w.-]*))?)?\??"
_SECRET = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_SETTINGS = {"pool_size": 8, "lease_seconds": 15, "timeout_seconds": 5}
_MALFORMED = (
    "A database's URL looks like postgresql://user:password@host:5432/name?sslmode=require, and this one "
    "does not. Give it as text, not as a Path, and percent-encode any of @ / ? & % in the password."
)


def is_url(where: object) -> bool:
    """Also for a URL that we refuse, which must not become the name of a folder, password and all."""
    text = str(where) if isinstance(where, (str, os.PathLike)) else ""
    return (":" in text or "=" in text) and bool(re.match(_MEANT_AS_URL, text))


class DatabaseUrl(str):
    """As text it is the URL without its password. The object still connects, also after pickling."""

    secrets: dict[str, str]
    conninfo: str
    """The URL for libpq, without `secrets` and our own settings."""
    user: str
    database: str
    login_files: list[str]
    """The files with a password or a private key that the URL names."""
    entry: str
    """The name of one log, if the URL has that after the database's name. It is no part of the text."""
    pool_size: int
    lease_seconds: float
    timeout_seconds: float
    _base: str
    _query: str

    @classmethod
    def parse(cls, given: object) -> Self:
        if isinstance(given, cls):
            return given
        text = str(given).strip()
        if not (scheme := re.match(_SCHEME, text)):
            raise ConfigError(_MALFORMED)
        head, query = [*re.split(_QUERY, text[scheme.end() :], maxsplit=1), ""][:2]
        login, _, place = head.rpartition("@")
        user, _, password = login.partition(":")
        secrets, shown = ({"password": unquote(password)} if password else {}), {}
        for name, equals, value in (pair.partition("=") for pair in query.split("&") if pair):
            if name in _SECRET:
                secrets[name] = unquote(value)
            elif equals and (name == "user" or "@" not in value):
                shown[name] = value
            else:
                raise ConfigError(_MALFORMED)
        if not (found := re.fullmatch(_PLACE, place)):
            raise ConfigError(_MALFORMED)
        base = f"postgresql://{user.replace('@', '%40')}{'@' * bool(user)}{found[1]}/{found[2] or ''}"
        url = cls(base + _as_query(shown))
        url._base, url._query, url.secrets, url.entry = base, _as_query(shown), secrets, found[3] or ""
        url.user, url.database = (
            unquote(shown.get("user", user)),
            unquote(shown.get("dbname", found[2] or "")),
        )
        url.login_files = [unquote(shown[name]) for name in ("passfile", "sslkey") if shown.get(name)]
        numbers = {name: _number(name, shown.pop(name, usual)) for name, usual in _SETTINGS.items()}
        url.lease_seconds, url.timeout_seconds = numbers["lease_seconds"], numbers["timeout_seconds"]
        url.pool_size, url.conninfo = math.ceil(numbers["pool_size"]), base + _as_query(shown)
        return url

    def of(self, entry: str) -> str:
        """The URL of one log in this database."""
        return f"{self._base}/{entry}{self._query}"

    def at(self, entry: str) -> Self:
        """The same, with another `entry`."""
        url = copy.copy(self)
        url.entry = entry
        return url


def _as_query(parameters: dict[str, str]) -> str:
    return "?" * bool(parameters) + "&".join(f"{name}={value}" for name, value in parameters.items())


def _number(name: str, given: str | float) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", str(given)) or not float(given):
        raise ConfigError(f"{name} in the database's URL must be a number above zero, and under 100000.")
    return float(given)
