"""What `help` says of actions, skills and the session's own code."""

import inspect
import textwrap
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from coderuntime.worker import areas, levels, menu, old_search, search
from coderuntime.worker.caps import Action, Calls, Capability, Caps
from coderuntime.worker.outlines import module_name, outline, skill_stubs, stub
from coderuntime.worker.own_modules import OwnModules

_NO_MATCH = "No action matches. help(caps) lists the capabilities."


def describe(subject: Any, words: str, calls: Calls, own: OwnModules) -> str:
    skills = _skills(calls.menu)
    if type(subject) is str and subject in skills:
        return outline(subject, skills[subject])
    if type(subject) is str and levels.has("search"):
        subject, words = Caps(calls), f"{subject} {words}".strip()
    if not isinstance(subject, (Caps, Capability, Action)):
        return _of_own_code(subject, own) or str(
            getattr(subject, "__doc__", None) or f"No help for {type(subject).__name__}."
        )
    offered = calls.menu_with("")
    if isinstance(subject, Caps) and not words:
        entries = [(name, entry) for name, entry in menu.decode(offered).items() if entry["actions"]]
        lines = [f"caps.{name}: {e['doc']} ({len(e['actions'])} actions)" for name, e in entries]
        listed = [entry["doc"] for entry in menu.decode(offered).values() if entry.get("modules")]
        return "\n".join([*lines, 'See help(caps.NAME), or search with help(caps, "words").', *listed])
    prefix = "" if isinstance(subject, Caps) else f"{subject.__name__}."
    stubs = {name: each for name, each in menu.stubs(offered).items() if f"{name}.".startswith(prefix)}
    if not prefix:
        stubs |= skill_stubs(menu.skills(calls.menu))
    if not levels.has("search"):
        return old_search.listing(stubs, words) or _NO_MATCH
    if isinstance(subject, Capability) and sum(map(len, stubs.values())) > search.ROOM:
        stated = menu.areas(offered)
        shorts = {name.removeprefix(prefix): stated.get(name) for name in stubs}
        if listing := _of_area(shorts, words) if words else _of_many(subject.__name__, shorts, stubs):
            return listing
    if not words:
        return "\n".join(stubs.values()) or _NO_MATCH
    return (
        search.best([stubs[name] for name in _index(offered).find(str(words)) if name in stubs]) or _NO_MATCH
    )


def _of_many(capability: str, stated: dict[str, str | None], stubs: dict[str, str]) -> str:
    """For a capability whose stubs would not fit in an observation."""
    if len(outlines := "\n".join(map(search.outline, stubs.values()))) <= search.ROOM:
        return f"{outlines}\nhelp(caps.{capability}.NAME) shows the whole of one."
    listing = areas.overview(stated, search.ROOM) or textwrap.shorten(", ".join(stated), search.ROOM)
    return (
        f'{listing}\nhelp(caps.{capability}, "words") searches these {len(stubs)} actions, or lists an area.'
    )


def _of_area(stated: dict[str, str | None], words: str) -> str:
    """Its actions' names, if the words are an area that is too large for a search to show."""
    names = areas.by_area(stated).get(words, [])
    return f"{words}: {', '.join(names)}" if len(names) > search.SHOWN else ""


@lru_cache(1)
def _index(offered: bytes) -> search.Index:
    return search.Index(menu.stubs(offered) | skill_stubs(menu.skills(offered)), menu.areas(offered))


def _skills(offered: bytes) -> dict[str, str]:
    return {module_name(path): text for path, text in menu.skills(offered).items()}


def _of_own_code(subject: Any, own: OwnModules) -> str:
    if type(subject) is ModuleType and (loaded := own.loaded.get(subject.__name__)) and loaded.made_from:
        return outline(subject.__name__, loaded.made_from[subject.__name__].text)
    if type(subject) is FunctionType and subject.__module__ in own.loaded and levels.has("own modules"):
        return stub(
            f"{subject.__module__}.{subject.__qualname__}{inspect.signature(subject)}", subject.__doc__
        )
    return ""
