"""`coderuntime run`: one snippet, one session."""

import json
import keyword
import sys
from functools import partial
from typing import Annotated, Any

import typer

from coderuntime.cli.options import AsJson, Settings, make_app, runtime_flags, split_pair
from coderuntime.cli.outcome import Review, see_through, with_review
from coderuntime.cli.terminal import choose_approver
from coderuntime.errors import ConfigError
from coderuntime.text import decode, read_text

app = make_app()


@app.command()
@runtime_flags
def run(
    settings: Settings,
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="The snippet's file, or - for stdin.")
    ] = None,
    code: Annotated[
        str | None, typer.Option("--code", "-c", metavar="CODE", help="The snippet itself.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=VALUE", help="Set a variable, from JSON, text or @FILE."),
    ] = None,
    review: Review = False,
    as_json: AsJson = False,
) -> None:
    """Run a snippet: confined, permitted by the policy, and logged.

    A call that a rule asks about prompts at a terminal. Elsewhere the run pauses, with exit status 3.
    """
    source = _source(file, code)
    variables = dict(map(_input, inputs or ()))
    settings = with_review(settings, review)
    approver = choose_approver()
    with (
        settings.make_runtime(approver=approver) as runtime,
        runtime.session(labels=settings.labels) as session,
    ):
        start = partial(session.run, source, inputs=variables or None)
        status = see_through(session, start, approver, settings, as_json)
    raise typer.Exit(status)


def parse_value(text: str) -> Any:
    """JSON if it is JSON, else the text itself."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return text


def _source(file: str | None, code: str | None) -> str:
    if code is not None and file is None:
        return code
    if file is None or code is not None:
        raise ConfigError("Give one snippet: a FILE, - for stdin, or -c CODE.")
    return decode(sys.stdin.buffer.read(), "stdin") if file == "-" else read_text(file)


def _input(pair: str) -> tuple[str, Any]:
    name, text = split_pair(pair, "--input")
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ConfigError(f"--input sets a variable, and {name!r} is not a name for one.")
    if not text.startswith("@"):
        return name, parse_value(text)
    content = read_text(path := text[1:])
    try:
        return name, json.loads(content) if path.lower().endswith(".json") else content
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
