"""What `help` says of actions, skills and the session's own code."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from coderuntime.worker import levels, menu
from coderuntime.worker.caps import Action, Capability, Caps
from coderuntime.worker.own_modules import OwnModules

_MATCHES = 12


def describe(subject: Any, words: str, offered: bytes, own: OwnModules) -> str:
    skills = {_module_name(path): text for path, text in menu.skills(offered).items()}
    if type(subject) is str and subject in skills:
        return outline(subject, skills[subject])
    if not isinstance(subject, (Caps, Capability, Action)):
        return _of_own_code(subject, own) or str(
            getattr(subject, "__doc__", None) or f"No help for {type(subject).__name__}."
        )
    if isinstance(subject, Caps) and not words:
        entries = [(name, entry) for name, entry in menu.decode(offered).items() if entry["actions"]]
        lines = [f"caps.{name}: {e['doc']} ({len(e['actions'])} actions)" for name, e in entries]
        listed = [entry["doc"] for entry in menu.decode(offered).values() if entry.get("modules")]
        return "\n".join([*lines, 'See help(caps.NAME), or search with help(caps, "words").', *listed])
    prefix = "" if isinstance(subject, Caps) else f"{subject.__name__}."
    stubs = {name: stub for name, stub in menu.stubs(offered).items() if f"{name}.".startswith(prefix)}
    if not prefix:
        stubs |= {name: stub for skill, text in skills.items() for name, stub in _definitions(skill, text)}
    names = _best(stubs, words) if words else list(stubs)
    if not names:
        return "No action matches. help(caps) lists the capabilities."
    shown = names[:_MATCHES] if words else names
    more = [f"{len(names) - len(shown)} more match; add words to narrow."] if len(shown) < len(names) else []
    return "\n".join([*(stubs[name] for name in shown), *more])


def outline(name: str, source: str) -> str:
    """A module's docstring and its public functions and classes, without running it."""
    about = ast.get_docstring(ast.parse(source)) or ""
    return "\n".join(
        [f"import {name}", *filter(None, [about]), *(stub for _, stub in _definitions(name, source))]
    )


def _of_own_code(subject: Any, own: OwnModules) -> str:
    if type(subject) is ModuleType and (loaded := own.loaded.get(subject.__name__)) and loaded.made_from:
        return outline(subject.__name__, loaded.made_from[subject.__name__].text)
    if type(subject) is FunctionType and subject.__module__ in own.loaded and levels.has("own modules"):
        return _stub(
            f"{subject.__module__}.{subject.__qualname__}{inspect.signature(subject)}", subject.__doc__
        )
    return ""


def _definitions(owner: str, source: str | ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node in (ast.parse(source) if isinstance(source, str) else source).body:
        name = getattr(node, "name", "_")
        if not isinstance(name, str) or (name[0] == "_" and name != "__init__"):
            continue
        full = f"{owner}.{name}"
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            kind = "async " * isinstance(node, ast.AsyncFunctionDef)
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            yield full, _stub(f"{kind}{full}({ast.unparse(node.args)}){returns}", ast.get_docstring(node))
        elif isinstance(node, ast.ClassDef):
            fields = [ast.unparse(each) for each in node.body if isinstance(each, ast.AnnAssign)]
            yield full, _stub(f"class {full}", "\n".join([ast.get_docstring(node) or "", *fields]))
            yield from _definitions(full, node)


def _stub(signature: str, doc: str | None) -> str:
    return f"{signature}\n{textwrap.indent(inspect.cleandoc(doc or ''), '    ')}".rstrip()


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _best(stubs: dict[str, str], words: str) -> list[str]:
    """Names of the matching actions. A word counts most in a name, and the more the rarer it is."""
    scores = dict.fromkeys(stubs, 0.0)
    for word in re.findall(r"[^\W_]+", words.lower()):
        stem = word.removesuffix("s") if len(word) > 3 else word
        hits = [name for name, stub in stubs.items() if stem in stub.lower() or stem in name.lower()]
        for name in hits:
            scores[name] += (1 + 1 / len(hits)) * (2 if stem in name.lower() else 1)
    return sorted((name for name in stubs if scores[name]), key=lambda name: -scores[name])
