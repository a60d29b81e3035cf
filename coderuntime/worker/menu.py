"""What the host has told the worker that the session offers."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from coderuntime.core.binding.arguments import Arguments, Mismatch, UnknownArgument
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import load_json

decode: Callable[[bytes], dict[str, Any]] = lru_cache(32)(load_json)


@lru_cache(32)
def with_effects(menu: bytes) -> frozenset[str]:
    """The names of the actions that are not reads."""
    entries = decode(menu).items()
    return frozenset(f"{name}.{action}" for name, entry in entries for action in entry.get("effects", ()))


def stubs(menu: bytes) -> dict[str, str]:
    entries = decode(menu).items()
    return {f"{name}.{action}": stub for name, entry in entries for action, stub in entry["actions"].items()}


@lru_cache(64)
def areas(menu: bytes) -> dict[str, str]:
    entries = decode(menu).items()
    return {f"{name}.{key}": area for name, entry in entries for key, area in entry.get("areas", {}).items()}


def exists(menu: bytes, name: str) -> bool:
    """Whether there is such an action, even one that the policy never allows."""
    capability, _, action = name.partition(".")
    entry = decode(menu).get(capability)
    return entry is not None and (action in entry["actions"] or frames.unlisted(name) in entry["unlisted"])


@lru_cache(64)
def mismatch(menu: bytes, name: str, positional: int, keywords: tuple[str, ...]) -> str:
    """Why a call of this form can't bind, whatever its values are. Empty if it can."""
    try:
        if arguments := _untyped_arguments(menu, name):
            arguments.bind([0] * positional, dict.fromkeys(keywords, 0))
    except UnknownArgument as unknown:
        return f"there is no argument {unknown.name!r}"
    except Mismatch as problem:
        return str(problem)
    return ""


def _untyped_arguments(menu: bytes, name: str) -> Arguments | None:
    """The host's own binder for an offered action, but one that takes 0 for every value."""
    capability, _, action = name.partition(".")
    if (given := decode(menu).get(capability, {}).get("parameters", {}).get(action)) is None:
        return None
    spellings, required, positional, open_ended = given
    names = dict(each if type(each) is list else [each, each] for each in spellings)
    schema = {"properties": {each: {"type": "integer"} for each in names}, "required": required}
    return Arguments(schema, names, positional=positional, open_ended=open_ended, sensitive=frozenset())


@lru_cache(1)
def skills(menu: bytes) -> Mapping[str, str]:
    """The source of each skill's file, by its path."""
    return {path: text for entry in decode(menu).values() for path, text in entry.get("modules", {}).items()}


def is_skill(menu: bytes, root: str) -> bool:
    return any(path.partition("/")[0] in (root, f"{root}.py") for path in skills(menu))


def no_such_action(name: str, offered: list[str], is_tool: bool) -> str:
    from difflib import get_close_matches

    if not offered:
        return f"there is no action {name}: this session is allowed none."
    capability, _, action = name.partition(".")
    near = [each for each in offered if each.partition(".")[2] == (action or capability)]
    near = near or get_close_matches(name, offered, 3)
    near = near or [each for each in offered if each.startswith(f"{capability}.")]
    if is_tool:  # A JSON tool call, whose model can't run help.
        return f"there is no tool {name}. Try {', '.join((near or offered)[:8])}."
    hint = f" Try {', '.join(f'caps.{each}' for each in near[:8])}." if near else ""
    return f'there is no action {name}.{hint} help(caps, "words") searches them all.'
