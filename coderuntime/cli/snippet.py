"""The work of `coderuntime run`, and a short way to it.

Importing typer, which imports pydantic, takes as long as all the rest of a run. So a well-formed command line
is read here, from the same table of flags, and typer is left with help and mistakes.
"""

import json
import keyword
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args, get_origin

from coderuntime.cli.flags import FLAGS, settings_from, split_pair
from coderuntime.cli.outcome import see_through, with_review
from coderuntime.cli.terminal import choose_approver
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.text import decode, read_text

_KINDS: dict[str, Any] = {flag: (get_args(kind) or [kind])[0] for flag, (_, kind, *_) in FLAGS.items()}
_KINDS |= {"--code": str, "--input": list[str], "--review": bool, "--json": bool}


def run_snippet(
    settings: Settings, file: str | None, code: str | None, inputs: Sequence[str], review: bool, as_json: bool
) -> int:
    """Returns the exit status."""
    from coderuntime.api.runtime import one_shot_session

    source = _source(file, code)
    variables = dict(map(parse_input, inputs))
    settings = with_review(settings, review)
    approver = choose_approver()
    with (
        settings.make_runtime(approver=approver) as runtime,
        one_shot_session(runtime, {"labels": settings.labels}) as session,
    ):
        start = partial(session.run, source, inputs=variables or None)
        status = see_through(session, start, approver, settings, as_json)
    return status


def run_directly(argv: Sequence[str]) -> int | None:
    """The exit status, or None with nothing done if the command line is for typer to answer."""
    try:
        given = _read(argv)
    except (LookupError, ValueError):
        return None
    settings = settings_from({flag: given[flag] for flag in FLAGS if flag in given})
    file, code, inputs = given.get("FILE"), given.get("--code"), given.get("--input", [])
    return run_snippet(settings, file, code, inputs, "--review" in given, "--json" in given)


def _read(argv: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if "FILE" not in given and (word == "-" or not word.startswith("-")):
            given["FILE"] = word
            continue
        flag, equals, value = ("--code" if word == "-c" else word).partition("=")
        kind = _KINDS[flag]
        if kind is bool:
            if equals:
                raise ValueError(word)
            given[flag] = True
        elif get_origin(kind) is list:
            given.setdefault(flag, []).append(get_args(kind)[0](value if equals else words.pop(0)))
        else:
            given[flag] = kind(value if equals else words.pop(0))
    return given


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


def parse_input(pair: str) -> tuple[str, Any]:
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
