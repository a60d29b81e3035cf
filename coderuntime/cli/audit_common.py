"""What the audit commands share: their options, finding logs, and reporting damage."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from coderuntime.audit.display import dump, shown
from coderuntime.audit.filters import Filter, parse_time
from coderuntime.audit.reader import find_logs
from coderuntime.cli.audit_table import screen_width, wrap
from coderuntime.cli.options import split_pair
from coderuntime.config import Settings
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.chain import read_key


def _many(flag: str, metavar: str, summary: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=summary, show_default=False)


Target = Annotated[
    str | None,
    typer.Argument(
        metavar="LOG",
        help="A log, a folder of logs, or a session id or its start. By default, the audit folder.",
        show_default=False,
    ),
]
Since = Annotated[str | None, _many("--since", "TIME", "From this age (7d), date or time; UTC by default.")]
Until = Annotated[str | None, _many("--until", "TIME", "Up to this age or time, or through this date.")]
Labels = Annotated[list[str] | None, _many("--label", "NAME=VALUE", "Only sessions with this label.")]
Names = Annotated[list[str] | None, _many("--call", "GLOB", "Only these actions, as in 'fs.*'.")]
Places = Annotated[
    list[str] | None, _many("--resource", "GLOB", "Only calls that touch this, as in 'src/**'.")
]
Decisions = Annotated[
    list[str] | None, _many("--decision", "WORD", "allow, ask, invalid, or deny for every kind of refusal.")
]
Statuses = Annotated[list[str] | None, _many("--status", "WORD", "ok, error, denied, unknown, pending, ...")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout.")
]


class Damage:
    """Reports each damaged log on stderr and goes on, so that one can't hide the others."""

    def __init__(self) -> None:
        self.found = False

    def __call__(self, error: AuditError) -> None:
        self.found = True
        tell(f"coderuntime: {error}")

    def exit(self, failed: bool = False) -> None:
        if self.found or failed:
            raise typer.Exit(1)


def logs_of(target: str | None, settings: Settings) -> list[Path]:
    # Working out the default folder imports the runtime, which a path makes needless.
    return find_logs(target, Path() if target and os.path.exists(target) else settings.audit)


def folder_of(target: str | None, settings: Settings) -> Path | None:
    """The folder that `target` stands for, or None if it names one session."""
    if target is None:
        return settings.audit
    path = Path(target)
    return path if path.is_dir() and not (path.parent / f"{path.name}.jsonl").is_file() else None


def key_of(settings: Settings) -> bytes | None:
    return read_key(settings.audit_key_file)


def labels_from(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in (split_pair(pair, "--label") for pair in pairs or ()):
        if labels.setdefault(name, value) != value:
            raise ConfigError(f"--label {name} is given twice, and a session has one value for it.")
    return labels


def make_filter(
    since: str | None,
    until: str | None,
    labels: list[str] | None,
    calls: list[str] | None = None,
    resources: list[str] | None = None,
    decisions: list[str] | None = None,
    statuses: list[str] | None = None,
) -> Filter:
    return Filter(
        since=None if since is None else parse_time(since),
        until=None if until is None else parse_time(until, end=True),
        labels=labels_from(labels),
        calls=calls or (),
        resources=resources or (),
        decisions=decisions or (),
        statuses=statuses or (),
    )


def label_text(labels: dict[str, str]) -> str:
    return " ".join(shown(f"{name}={value}", 200) for name, value in labels.items())


def print_array(items: Iterable[Any], end: str = "\n") -> None:
    """One JSON array, an item to a line, written as the items come."""
    separator = "[\n"
    for item in items:
        sys.stdout.write(separator + dump(item))
        separator = ",\n"
    sys.stdout.write(("[]" if separator == "[\n" else "\n]") + end)


def say(text: str) -> None:
    print(*wrap(text, screen_width()), sep="\n")


def tell(text: str) -> None:
    sys.stdout.flush()
    print(shown(text), file=sys.stderr)


@contextmanager
def writing(path: Path | None, logs: list[Path]) -> Iterator[TextIO]:
    """Stdout, or a file that is as private as the logs that it is made from."""
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    real = path.resolve()
    among_logs = real.parent in {folder.resolve() for folder in {log.parent for log in logs}}
    if among_logs and (real.suffix == ".jsonl" or real.name in {"prune.log", *(log.name for log in logs)}):
        raise ConfigError(f"{path} would replace a log, or be taken for one. Write it to another folder.")
    try:
        with open(path, "w", encoding="utf-8", newline="", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Can't write {path}: {error.strerror}.") from None
