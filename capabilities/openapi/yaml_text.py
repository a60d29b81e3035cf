"""YAML as the JSON data that OpenAPI means by it.

PyYAML's own loader follows YAML 1.1, where `no` is false, `12:30` a number and a date no string. It also
recurses in C. So the data is built here, from its parser's events.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from coderuntime import ConfigError

_DEEPEST = 200
_MOST_REPEATED = 2_000_000
_WORDS = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")  # With a leading zero it is a code, such as 007.
_FLOAT = re.compile(r"[-+]?(([0-9]*\.[0-9]+|[0-9]+\.)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")


@dataclass
class _Open:
    """A list or mapping whose end has not come yet."""

    value: Any
    anchor: str | None = None
    size: int = 1
    key: str | None = None


def parse(text: str, source: str) -> Any:
    stack, anchors, repeated = [_Open([])], dict[str | None, tuple[Any, int]](), 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(_Open({} if isinstance(event, yaml.MappingStartEvent) else [], event.anchor))
                if len(stack) > _DEEPEST:
                    raise ValueError("it is nested too deep")
            elif isinstance(event, yaml.CollectionEndEvent):
                done = stack.pop()
                anchors[done.anchor] = done.value, done.size
                _add(stack[-1], done.value, done.size)
            elif isinstance(event, yaml.ScalarEvent):
                is_key = type(stack[-1].value) is dict and stack[-1].key is None
                anchors[event.anchor] = found = event.value if is_key else _scalar(event), 1
                _add(stack[-1], *found)
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise ValueError(f"*{event.anchor} names nothing that ends before it. Use $ref")
                if (repeated := repeated + anchors[event.anchor][1]) > _MOST_REPEATED:
                    raise ValueError(f"its aliases repeat more than {_MOST_REPEATED:,} values. Use $ref")
                _add(stack[-1], *anchors[event.anchor])
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise ConfigError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}.") from None
    except ValueError as error:
        line = event.start_mark.line + 1 if event.start_mark else 1
        raise ConfigError(f"{source}, line {line}: {error}.") from None
    documents = [each for each in stack[0].value if each is not None]
    if len(documents) > 1:
        raise ConfigError(f"{source} holds {len(documents)} YAML documents. Keep the one for this API.")
    return documents[0] if documents else None


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or (event.tag or "").endswith(":str"):
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)


def _add(parent: _Open, value: Any, size: int) -> None:
    parent.size += size
    if type(parent.value) is list:
        parent.value.append(value)
    elif parent.key is None:
        if isinstance(value, dict | list):
            raise ValueError("a key must be text. Put quotes round one that starts with { or [")
        parent.key = str(value)
    else:
        key, parent.key = parent.key, None
        merged = value if type(value) is list else [value]
        if key == "<<" and all(type(each) is dict for each in merged):
            for each in merged:
                parent.value |= {name: item for name, item in each.items() if name not in parent.value}
        else:
            parent.value[key] = value
