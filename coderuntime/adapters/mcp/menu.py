"""The tools that a client sees, and the search that stands in for a menu too large to show."""

import textwrap
from collections.abc import Mapping
from typing import Any

from mcp import types

from coderuntime import Runtime
from coderuntime.authoring import Action
from coderuntime.authoring.known_labels import given_labels
from coderuntime.worker.outlines import skill_stubs
from coderuntime.worker.search import Index, best

RUN, SEARCH = "run_python", "search_actions"
_CLIENTS_SHOW = 2048
"""Claude Code cuts a tool's description here. It counts as JavaScript does, in UTF-16 units."""
_CODE = {"type": "string", "description": "The Python to run."}
_SESSION = {"type": "string", "description": "The session named in an earlier result, to keep its variables."}
_QUERY = {"type": "string", "description": "A few words, or an action's name."}


def tools(runtime: Runtime, labels: Mapping[str, str], *, handles: bool) -> list[types.Tool]:
    description, offered = runtime._describe(labels), _offered(runtime, labels)
    uncut = len(description.encode("utf-16-le", "surrogatepass")) // 2 <= _CLIENTS_SHOW
    complete = uncut and description == runtime._describe(labels, max_chars=1 << 30)
    run = types.Tool(
        name=RUN,
        description=description if complete else f"{_directions(offered)}\n\n{description}",
        input_schema=_schema("code", code=_CODE, **({"session": _SESSION} if handles else {})),
    )
    search = types.Tool(
        name=SEARCH,
        description=f"Find the signatures of actions and skills that {RUN} can call.",
        input_schema=_schema("query", query=_QUERY),
        annotations=types.ToolAnnotations(read_only_hint=True),
    )
    return [run] if complete else [run, search]


def _directions(offered: list[Action]) -> str:
    """They come first, where no client cuts them off."""
    names = ", ".join(dict.fromkeys(action.name.partition(".")[0] for action in offered))
    return (
        f"Run Python that calls the actions of: {textwrap.shorten(names, 400, placeholder=' and more')}. "
        f'To find an action that you don\'t see below, call the tool {SEARCH}, or run help(caps, "words").'
    )


def search(runtime: Runtime, labels: Mapping[str, str], query: str) -> str:
    offered = _offered(runtime, labels)
    stubs = {action.name: action.stub for action in offered}
    stubs |= skill_stubs({path: text for each in runtime.capabilities for path, text in each.modules.items()})
    found = Index(stubs, {action.name: action.area or "" for action in offered}).find(query)
    if not found:
        names = sorted({action.name.partition(".")[0] for action in offered})
        return f"No action matches. Try other words, or a capability's name: {', '.join(names)}."
    return best([stubs[name] for name in found])


def _offered(runtime: Runtime, labels: Mapping[str, str]) -> list[Action]:
    policy = given_labels(runtime.policy, labels)
    actions = (action for capability in runtime.capabilities for action in capability.actions.values())
    return [each for each in actions if policy.might_allow(each.name, each.effect, each.operations)]


def _schema(required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [required]}
