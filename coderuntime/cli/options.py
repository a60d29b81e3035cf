"""Giving a command the shared flags, without its repeating them."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from coderuntime.cli.flags import FLAGS, settings_from, split_pair
from coderuntime.config import Settings

__all__ = ["AsJson", "Review", "Settings", "log_flags", "make_app", "runtime_flags", "split_pair"]

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="Set a variable, from JSON, text or @FILE."),
]
Review = Annotated[bool, typer.Option("--review", help="Stage writes, then show the diff and ask once.")]


def make_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False, pretty_exceptions_enable=False)


def runtime_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `run`, in place of its parameter `settings: Settings`."""
    return _with_flags(command, list(FLAGS))


def log_flags(command: Callable[..., None]) -> Callable[..., None]:
    """As `runtime_flags`, with only those that say where the logs and their key are."""
    return _with_flags(command, ["--audit", "--key-file", "--config", "--profile"])


def _with_flags(command: Callable[..., None], flags: list[str]) -> Callable[..., None]:
    names = {"flag" + flag.replace("-", "_"): flag for flag in flags}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        if "context" in values and values["context"].invoked_subcommand:  # A group's own action.
            return
        given = {flag: values.pop(name) for name, flag in names.items()}
        command(
            **values, settings=settings_from({flag: each for flag, each in given.items() if _is_given(each)})
        )

    own = inspect.signature(command, eval_str=True).parameters
    parameters = [each for each in own.values() if each.name != "settings"]
    for name, flag in names.items():
        _, kind, placeholder, panel, summary = FLAGS[flag]
        info = typer.Option(
            flag, metavar=placeholder, help=summary, rich_help_panel=panel, show_default=False
        )
        default = False if kind is bool else None
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
            )
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != []
