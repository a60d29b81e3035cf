"""Finding actions in a reply's text: fenced code, and Hermes or Qwen tags.

What a reply merely mentions is no action: anything in its reasoning, a tag in backticks or in the middle of
a sentence, a block in another language.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from coderuntime.agent.arguments import Unreadable, read_arguments

_PYTHON = {"python", "py", "python3"}
# Models open a block at the end of a sentence, and close it at the end of a line of code.
_OPENING = re.compile(r"(?:^[ \t]*+|(?<=[:.] )(?=```py))(`{3,}+|~{3,}+)([^`\n]*+)$", re.MULTILINE)
_CLOSING = re.compile(r"(?:^[ \t]*+|(?<=[)\]]))(`{3,}+|~{3,}+)[ \t\r]*+$", re.MULTILINE)
# Lazy, not possessive with a lookahead, which Python before 3.11.5 matches wrongly.
_TRIPLE_QUOTES = re.compile(
    r"#[^\n]*+|(\"{3}|'{3})(?:\\.|[^\\])*?(?:(?P<closed>\1)|\\?\Z)"
    r"""|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?""",
    re.DOTALL,
)
_TAG_OR_QUOTED = re.compile(
    r"(?P<fence>^[ \t]*+(?:`{3,}+|~{3,}+)[^`\n]*+$)|`[^`\n]*+`|(?P<tag><tool_call>\s*+(?=[{<]|\Z))",
    re.MULTILINE,
)
_JSON_PART = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|</tool_call>|["']""", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]*+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*+<parameter=([^>\n]*+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_AFTER_TAG = re.compile(r"[ \t\r]*+(\n|\Z|<tool_call>)")
_CLOSE = "</tool_call>"
_MOST_INNER_FENCES = 200


class CutOff(Exception):
    """The text opens an action and never closes it."""


@dataclass(frozen=True, slots=True)
class Tag:
    """One `<tool_call>`. With `textual`, every argument is still the text that stood in its element."""

    name: str
    arguments: dict[str, Any]
    textual: bool = False
    problem: str = ""


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that opens a reply in `<think>` tags, and the rest."""
    start = text.lstrip()
    if start.startswith("<think>"):
        reasoning, _, rest = start.removeprefix("<think>").partition("</think>")
        return reasoning.strip(), rest.lstrip()
    # Some chat templates write the opening tag themselves, so only the closing one arrives.
    closing = re.search(r"^</think>[ \t]*$", text, re.MULTILINE)
    if closing and "<think>" not in text[: closing.start()]:
        return text[: closing.start()].strip(), text[closing.end() :].lstrip()
    return "", text


def python_blocks(text: str) -> tuple[list[str], str]:
    """The code of each block fenced as Python, and the text after the last one."""
    text = text.replace("\r\n", "\n")
    blocks: list[str] = []
    position = end = 0
    while opening := _OPENING.search(text, position):
        python = opening[2].strip().lower() in _PYTHON
        closing = _closing(text, opening, python)
        if closing is None:
            if python:
                raise CutOff
            break
        position = closing.end()
        if python and (code := text[opening.end() + 1 : closing.start()]).strip():
            blocks.append(code)
            end = position
    return blocks, text[end:]


def _closing(text: str, opening: re.Match[str], python: bool) -> re.Match[str] | None:
    """The fence that ends a block. Code that writes Markdown holds fences of its own, inside strings."""
    inner = 0
    for fence in _CLOSING.finditer(text, opening.end() + 1):
        if fence[1].startswith(opening[1]):
            if not (python and _in_string(text[opening.end() : fence.start()])):
                return fence
            if (inner := inner + 1) > _MOST_INNER_FENCES:
                break
    return None


def _in_string(code: str) -> bool:
    return any(token[1] and not token["closed"] for token in _TRIPLE_QUOTES.finditer(code))


def tool_tags(text: str) -> list[Tag]:
    """Each `<tool_call>` that ends its line or is followed by another."""
    tags: list[Tag] = []
    position = 0
    while found := _TAG_OR_QUOTED.search(text, position):
        position = found.end()
        if found["fence"]:
            opening = _OPENING.match(text, found.start())
            closing = opening and _closing(text, opening, False)
            position = closing.end() if closing else len(text)
        elif found["tag"]:
            end = _tag_end(text, position)
            body, position = text[position:end].strip(), end + len(_CLOSE)
            if _AFTER_TAG.match(text, position):
                tags.append(_tag(body))
    return tags


def _tag_end(text: str, start: int) -> int:
    """Where the closing tag stands, passing over any that a JSON string holds."""
    if text.startswith("{", start):
        for part in _JSON_PART.finditer(text, start):
            if part[0] == _CLOSE:
                return part.start()
            if len(part[0]) == 1:
                break
    if (end := text.find(_CLOSE, start)) < 0:
        raise CutOff
    return end


def _tag(body: str) -> Tag:
    if function := _FUNCTION.fullmatch(body):
        arguments, position = {}, 0
        while parameter := _PARAMETER.match(function[2], position):
            arguments[parameter[1].strip()], position = parameter[2], parameter.end()
        unread = function[2][position:].strip()
        return Tag(function[1].strip(), arguments, True, "a <parameter> is never closed" if unread else "")
    try:
        call = read_arguments(body)
        given = call.get("arguments", call.get("parameters", {}))
        if not isinstance(name := call.get("name"), str):
            raise Unreadable('the call has no "name"')
        return Tag(name, read_arguments(given if isinstance(given, str) else json.dumps(given)))
    except Unreadable as error:
        return Tag("", {}, problem=str(error))
