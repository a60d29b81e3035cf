"""The host's side of PostgreSQL: which login a call gets, and whether that login may be used."""

import math
import os
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from coderuntime import CapabilityError, ConfigError, Context, PermissionDenied, Protected
from coderuntime.capabilities.db import catalog
from coderuntime.capabilities.db.engine import Bounds, Engine, Job, Params, shaped
from coderuntime.capabilities.db.placeholders import numbered
from coderuntime.capabilities.offload import Caller
from coderuntime.capabilities.turns import working
from coderuntime.stores import DatabaseUrl

_RECHECK_SECONDS = 60
_CHECK_BOUNDS = {"max_rows": 1, "most": 1 << 20, "seconds": 30}
_PACKAGES = ("psycopg", "psycopg_binary", "psycopg_c", "typing_extensions")
_LIBPQ_READS = ("PG", "HOME", "KRB5", "SSL_CERT_")
_PASSING = ("SET", "RESET", "LISTEN", "PREPARE", "DECLARE CURSOR", "LOCK TABLE")


class _Startup(NamedTuple):
    cancelled: threading.Event
    session_id: str = ""
    deadline: float = math.inf


class Postgres:
    def __init__(
        self, name: str, url: object, login: Callable[[Any], str | None] | None, bounds: Bounds
    ) -> None:
        if login is not None and (url is not None or not callable(login)):
            raise ConfigError(f"{name} takes a URL, or else as login= a function from a context to a URL.")
        if not find_spec("psycopg"):
            raise ConfigError("A PostgreSQL database needs psycopg: pip install 'coderuntime[postgres]'")
        self._name, self._login, self._bounds = name, login, bounds
        self._url = None if login else _parsed(url)
        self._checked: dict[tuple[str, str | None], float] = {}
        # The overtime is for connecting, and the grace for ending the statement on the server.
        self.engine = Engine("postgres_engine.py", overtime=15, grace=3, packages=_PACKAGES)

    def start(self, *, protected: Protected) -> None:
        self._checked.clear()
        if self._url is not None:
            try:
                self._check(_Startup(threading.Event()), self._url, protected.audit_url)
            except (CapabilityError, PermissionDenied) as error:
                self.engine.close()
                raise ConfigError(f"caps.{self._name} can't use {self._url}. {error}") from None

    def resource(self, ctx: Context) -> str:
        return self._url_for(ctx).database or self._name

    def run(self, ctx: Context, action: str, sql: str = catalog.TABLES, params: Params = None) -> Any:
        url = self._url_for(ctx)
        if (url.database or self._name) != ctx.resources[0].name:
            raise PermissionDenied("The session's login changed after the call was allowed.")
        if "\0" in sql:  # libpq would run what stands before it.
            raise ValueError("The statement holds a NUL character. Pass bytes in params.")
        sql, values = numbered(sql, params)
        if self._login:
            ctx.note(login=url.user)
        with working(ctx):
            self._check(ctx, url, ctx.protected.audit_url)
            job = _job(url, action, sql, values) | self._bounds.of(ctx) | {"session": ctx.session_id}
            table = self.engine.run(ctx, job)
        if table["command"] in _PASSING:
            ctx.remark(f"ran {table['command']}, which lasts only for that call")
        return shaped(action, table)

    def _url_for(self, ctx: Context) -> DatabaseUrl:
        if self._url is not None:
            return self._url
        refusal = f"This session's context names no login for caps.{self._name}"
        try:
            given = self._login(ctx.context) if self._login and ctx.context is not None else None
            url = None if given is None else _parsed(given)
        except Exception as error:  # Its text is the application's, and may hold a password.
            raise PermissionDenied(f"{refusal}: login= gave {type(error).__name__}.") from None
        if url is None or not url.user:  # libpq would fall back on a user that all tenants share.
            raise PermissionDenied(f"{refusal}.")
        return url

    def _check(self, caller: Caller, url: DatabaseUrl, audit: str | None) -> None:
        """Refuse a login that reaches the logs, and warn of one that reaches the server's files."""
        last = self._checked.get(key := (url.conninfo, audit))
        if last is not None and time.monotonic() - last < _RECHECK_SECONDS:
            return
        ask = partial(self._facts, caller)
        facts = ask(url, None)
        reach = facts["reach"]
        if audit is not None and not reach:
            there = ask(DatabaseUrl.parse(audit), facts["login"])
            # One server has many addresses, and one time at which it started.
            reach = there["started"] == facts["started"] and there["reach"]
        if reach:
            raise PermissionDenied(
                f"The login {facts['login']} can reach the audit store's tables: {reach}. "
                "Use a login of its own, without those rights."
            )
        if last is None and facts["power"]:
            warnings.warn(
                f"caps.{self._name} logs in as {facts['login']}, which {facts['power']}, so even a query can "
                "reach the server's files. Use a login with only the rights that snippets need.",
                stacklevel=1,
            )
        elif last is None and self._login and facts["bypasses"]:
            warnings.warn(
                f"caps.{self._name} logs in as {facts['login']}, which can bypass row-level security.",
                stacklevel=1,
            )
        self._checked[key] = time.monotonic()

    def _facts(self, caller: Caller, url: DatabaseUrl, login: str | None) -> Any:
        job = _job(url, "check", catalog.LOGIN, [login]) | _CHECK_BOUNDS | {"session": None}
        return shaped("query", self.engine.run(caller, job))[0]


def _parsed(given: object) -> DatabaseUrl:
    if (url := DatabaseUrl.parse(given)).entry:
        raise ConfigError(f"A database's URL ends with the database's name, as in {url}.")
    return url


def _job(url: DatabaseUrl, action: str, sql: str, values: list[Any]) -> Job:
    """The child starts bare, so it is also told what libpq would read here."""
    return {
        "action": action,
        "sql": sql,
        "params": values,
        "login": (url.conninfo, url.secrets, url.timeout_seconds),
        "folder": os.getcwd(),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_LIBPQ_READS)},
    }
