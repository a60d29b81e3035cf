"""A file that a task wrote, as one document that runs no script and can connect nowhere."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

from coderuntime.service.previews import markup, plain
from coderuntime.service.previews.embedding import MOST_BYTES, PICTURES, Embedder, data_url
from coderuntime.service.refusals import Refusal
from coderuntime.service.task_files import TaskFiles
from coderuntime.text import to_text

# No scripts: with them a page reaches the network by WebRTC, which no policy of the browser's stops.
POLICY = (
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; "
    "media-src data:; base-uri 'none'; form-action 'none'"
)
_PAGES, _TABLES = (".html", ".htm"), (".csv", ".tsv")
_TEXTS = (
    "", ".txt", ".text", ".md", ".rst", ".log", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml",
    ".toml", ".ini", ".cfg", ".py", ".js", ".ts", ".css", ".sql", ".sh", ".tex", ".diff", ".patch",
)  # fmt: skip
_SVG_NAMESPACE = "http://www.w3.org/2000/svg"
_PICTURE = (
    "<!doctype html><title>Preview</title><style>body{margin:0;"
    "background:repeating-conic-gradient(#eee 0 25%%,#fff 0 50%%) 0 0/20px 20px}"
    "img{display:block;width:100vw;height:100vh;object-fit:scale-down}</style>"
    '<img alt="The file that the task wrote" src="%s">'
)


def is_previewable(path: str) -> bool:
    return _suffix(path) in (*_PAGES, *PICTURES, *_TABLES, *_TEXTS)


def prepare(files: TaskFiles, path: str) -> Callable[[], str]:
    """Raises the refusal, if there is one. What it returns makes the document."""
    content, suffix = files.content(path), _suffix(path)
    if not is_previewable(path):
        raise Refusal(404, f"There is no preview of a {suffix[:20]} file. Download it.")
    if suffix in (*_TABLES, *_TEXTS):
        return partial(plain.table if suffix in _TABLES else plain.text, plain.excerpt(content))
    if content.size > MOST_BYTES:
        most = f"over the {MOST_BYTES >> 20} MiB that a preview may have"
        raise Refusal(409, f"The file has {content.size:,} bytes, {most}. Download it.")
    data = content.head(MOST_BYTES)
    if suffix in _PAGES:
        return partial(markup.rewritten, markup.decoded(data), path, Embedder(files))
    if not data:
        raise Refusal(409, "The file is empty, so it holds no picture.")
    if suffix == ".svg" and _SVG_NAMESPACE not in to_text(data, errors="replace"):
        raise Refusal(409, f'A browser draws this file only if its svg tag has xmlns="{_SVG_NAMESPACE}".')
    return lambda: _PICTURE % data_url(PICTURES[suffix], data)


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()
