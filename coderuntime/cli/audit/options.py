"""What the audit commands ask alike: which logs, which of their calls, and where the output goes."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import typer

from coderuntime.audit.filters import Filter, parse_time
from coderuntime.audit.locating import own_logs
from coderuntime.audit.removals import Author
from coderuntime.audit.signing import SigningKey
from coderuntime.cli.options import Command, Flag, split_pair, with_flags
from coderuntime.cli.terminal import user_name
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.store import SUFFIX, StoredLog

Target = Annotated[
    str | None,
    typer.Argument(
        metavar="LOG",
        help="A log, a folder or database of logs, or a session id or its start. By default, all logs.",
        show_default=False,
    ),
]
Labels = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only sessions with this label.")
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout.")
]
SignKey = Annotated[Path | None, typer.Option(metavar="FILE", help="Sign with this key from `audit keygen`.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")]
_SESSION_FILTERS: dict[str, Flag] = {
    "since": ("--since", str, "TIME", None, "From this age (7d), date or time; UTC by default."),
    "until": ("--until", str, "TIME", None, "Up to this age or time, or through this date."),
    "labels": ("--label", list[str], "NAME=VALUE", None, "Only sessions with this label."),
}
_CALL_FILTERS: dict[str, Flag] = {
    "calls": ("--call", list[str], "GLOB", None, "Only these actions, as in 'fs.*'."),
    "resources": ("--resource", list[str], "GLOB", None, "Only calls that touch this, as in 'src/**'."),
    "decisions": ("--decision", list[str], "WORD", None, "allow, ask, invalid, or deny for every refusal."),
    "statuses": ("--status", list[str], "WORD", None, "ok, error, denied, unknown, pending, ..."),
}


def session_filters(command: Command) -> Command:
    """Give a command these flags in place of its parameter `chosen: Filter`."""
    return with_flags(command, "chosen", _SESSION_FILTERS, _choose)


def call_filters(command: Command) -> Command:
    return with_flags(command, "chosen", _SESSION_FILTERS | _CALL_FILTERS, _choose)


def _choose(given: dict[str, Any], values: dict[str, Any]) -> None:
    for name in given.keys() & {"since", "until"}:
        given[name] = parse_time(given[name], end=name == "until")
    values["chosen"] = Filter(labels=labels_from(given.pop("labels", None)), **given)


def labels_from(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in (split_pair(pair, "--label") for pair in pairs or ()):
        if labels.setdefault(name, value) != value:
            raise ConfigError(f"--label {name} is given twice, and a session has one value for it.")
    return labels


def author_from(settings: Settings, sign_key: Path | None) -> Author:
    return Author(user_name(), read_key(settings.audit_key_file), SigningKey.read(sign_key))


def check_apart(path: Path, logs: Sequence[StoredLog]) -> None:
    real = path.resolve()
    for store in {log.store for log in logs}:
        taken = {each.name for each in (*logs, *own_logs(store))}
        like_a_log = real.name in taken or real.suffix == SUFFIX
        if like_a_log and isinstance(store.where, Path) and real.parent == store.where.resolve():
            raise ConfigError(f"{path} would replace a log, or be taken for one. Write it to another folder.")


@contextmanager
def writing(path: Path | None, logs: Sequence[StoredLog], mode: Literal["w", "a"] = "w") -> Iterator[TextIO]:
    """Stdout, or a file that is as private as the logs that it is made from."""
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    check_apart(path, logs)
    try:
        with open(path, mode, encoding="utf-8", newline="", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Can't write {path}: {error.strerror}.") from None
