"""Giving a command the shared flags, without its repeating them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import typer

from coderuntime.cli.flags import FLAGS, settings_from, split_pair
from coderuntime.config import Settings

__all__ = ["AsJson", "Review", "Settings", "log_flags", "make_app", "runtime_flags", "split_pair"]

Command = Callable[..., None]
Values = dict[str, Any]
Flag = tuple[str, Any, str | None, str | None, str]
"""Its spelling, type, placeholder, panel in --help, and help."""
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="Set a variable, from JSON, text or @FILE."),
]
Review = Annotated[bool, typer.Option("--review", help="Stage writes, then show the diff and ask once.")]


def make_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False, pretty_exceptions_enable=False)


def runtime_flags(command: Command, flags: Iterable[str] = FLAGS) -> Command:
    """Give a command the flags of `run`, in place of its parameter `settings: Settings`."""

    def settle(given: Values, values: Values) -> None:
        values["settings"] = settings_from(given)

    return with_flags(command, "settings", {flag: (flag, *FLAGS[flag][1:]) for flag in flags}, settle)


def log_flags(command: Command) -> Command:
    """As `runtime_flags`, with only those that say where the logs, their key and their secret are."""
    return runtime_flags(command, ["--audit", "--key-file", "--secret-file", "--config", "--profile"])


def chain_flags(command: Command) -> Command:
    """As `log_flags`, for a command that reads no values. An auditor may lack the file of the secret."""

    @functools.wraps(command)
    def wrapper(settings: Settings, **values: Any) -> None:
        entries = tuple(each for each in settings.entries if each.key != ("audit_secret_file",))
        command(replace(settings, entries=entries), **values)

    return log_flags(wrapper)


def with_flags(
    command: Command, parameter: str, flags: Mapping[str, Flag], settle: Callable[[Values, Values], None]
) -> Command:
    """Replace a parameter by flags. `settle` gets those that were given, and adds to the other values."""
    names = {f"{parameter}_{key}".replace("-", "_"): key for key in flags}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        if "context" in values and values["context"].invoked_subcommand:  # A group's own action.
            return
        settle(
            {key: each for name, key in names.items() if (each := values.pop(name)) not in (None, [])}, values
        )
        command(**values)

    own = inspect.signature(command, eval_str=True).parameters
    parameters = [each for each in own.values() if each.name != parameter]
    for name, key in names.items():
        flag, kind, placeholder, panel, summary = flags[key]
        info = typer.Option(
            flag, metavar=placeholder, help=summary, rich_help_panel=panel, show_default=False
        )
        annotation = Annotated[kind | None, info]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
