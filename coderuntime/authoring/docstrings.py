"""Split a docstring into its prose and its notes on parameters, in Google, NumPy or Sphinx style."""

import inspect
import re

_TITLES = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments)"
_GOOGLE = re.compile(rf"^{_TITLES}:[ \t]*\n((?:[ \t]+.*(?:\n|\Z)|\n)+)", re.M)
_GOOGLE_ENTRY = re.compile(r"^\**(\w+)[ \t]*(?:\(.*?\))?[ \t]*:(.*(?:\n(?:[ \t].*|$))*)", re.M)
_NUMPY = re.compile(rf"^{_TITLES}\n-{{3,}}\n(.*?)(?=^[\w ]+\n-{{3,}}$|\Z)", re.M | re.S)
_NUMPY_ENTRY = re.compile(r"^\**(\w+).*((?:\n(?:[ \t].*|$))*)", re.M)
_SPHINX = re.compile(r"^:(param|type|rtype)\b(?:[^:\n]*?(\w+))?:(.*(?:\n[ \t]+.*)*)\n?", re.M)


def split_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    text = inspect.cleandoc(docstring or "")
    if ":" not in text and "---" not in text:
        return text.strip(), {}
    entries = [(name, note) for kind, name, note in _SPHINX.findall(text) if kind == "param"]
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        for body in section.findall(text):
            entries += entry.findall(inspect.cleandoc("\n" + body))
        text = section.sub("", text)
    return _SPHINX.sub("", text).strip(), {name: " ".join(note.split()) for name, note in entries}
