"""The code tool as a model sees it: its name and argument, and the parts of a result."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from coderuntime import Result, pictures
from coderuntime.api.observation import observe

NAME = "run_python"
BAD_ARGUMENTS = 'Nothing ran. The arguments must be a JSON object with one string: {"code": "..."}.'
UNSEEN = "[The images can't reach you. Print what you need to know.]"


def code_schema() -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "Python source."}},
        "required": ["code"],
        "additionalProperties": False,
    }


def code_from(arguments: object) -> str | None:
    """The snippet in a tool call's arguments, parsed or not. None if there is none."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)  # Models leave raw newlines in strings.
        except (ValueError, RecursionError):
            return None
    code = arguments.get("code") if isinstance(arguments, Mapping) else None
    return code if isinstance(code, str) else None


def text_only(result: Result) -> str:
    """The observation, for a model that won't get the pictures."""
    return f"{result.observation}\n{UNSEEN}" if result.outputs else result.observation


def losses(result: Result, most: int) -> str:
    """What the model is told of variables that are gone, or that may differ."""
    lost = Result("ok", state_lost=result.state_lost, recovery=result.recovery)
    return observe(lost, "", most) if lost.state_lost or lost.recovery else ""


def ending(result: Result, most: int) -> str:
    """The error and any loss of variables, without what was printed."""
    return observe(replace(result, stdout="", stderr="", outputs=[]), "", most)


def last_value(result: Result) -> Any:
    """The last expression, or its `repr` where it is of a type that can't leave the sandbox."""
    if result.value is None:
        return result.value_repr or None
    return pictures.labelled(result.value) if result.outputs else result.value
