"""Put into a page the pictures, fonts and stylesheets that it names, if the same task wrote them."""

import base64
import posixpath
import re
from pathlib import PurePosixPath
from urllib.parse import unquote

from coderuntime.service.previews.decoding import as_text
from coderuntime.service.refusals import Refusal
from coderuntime.service.task_files import TaskFiles

MOST_BYTES = 16 << 20
"""Of one file, and of all that a page embeds, counted at each use."""
PICTURES = {".svg": "image/svg+xml", ".jpg": "image/jpeg"} | {
    f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "avif", "bmp")
}
_TYPES = PICTURES | {f".{kind}": f"font/{kind}" for kind in ("woff", "woff2", "ttf", "otf")}
_MOST_USES, _MOST_DEPTH = 5000, 4
_STRING = r"""(?:"[^"\n]{0,2000}"|'[^'\n]{0,2000}')"""
_URL = rf"url\(\s{{0,99}}(?:{_STRING}|[^\s\"'()]{{0,2000}})\s{{0,99}}\)"
# A string or a comment is matched only so that what it says is left alone.
_CSS_PART = re.compile(
    rf"@import\s{{0,99}}(?P<sheet>{_URL}|{_STRING})(?P<media>[^;{{}}]{{0,200}});|(?P<url>{_URL})"
    rf"|{_STRING}|/\*.*?(?:\*/|\Z)",
    re.IGNORECASE | re.DOTALL,
)
_CHARSET = re.compile(rb'@charset "([\w.:-]{1,40})";')


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


class Embedder:
    """`base` is always the path of the file in which an address stands."""

    def __init__(self, files: TaskFiles) -> None:
        self._files, self._room, self._uses = files, MOST_BYTES, 0
        self._loaded: dict[str, bytes | None] = {}

    def url(self, address: str, base: str) -> str | None:
        """An address that needs no connection, or None."""
        if (address := address.strip())[:5].lower() == "data:":
            return address
        path = _resolved(address, base)
        kind = _TYPES.get(PurePosixPath(path).suffix.lower())
        return data_url(kind, data) if kind and (data := self._load(path)) else None

    def stylesheet(self, address: str, base: str, depth: int = 0) -> str:
        if depth > _MOST_DEPTH or not (data := self._load(path := _resolved(address, base))):
            return ""
        declared = _CHARSET.match(data)
        try:
            return self.css(as_text(data, declared[1].decode() if declared else None)[0], path, depth + 1)
        except Refusal:
            return ""

    def css(self, text: str, base: str, depth: int = 0) -> str:
        """An address that this misses does no harm: the document's policy stops all that CSS can fetch."""

        def embedded(found: re.Match[str]) -> str:
            if found["sheet"]:
                sheet = self.stylesheet(_address(found["sheet"]), base, depth)
                return f"@media {found['media']}{{{sheet}}}" if found["media"].strip() else sheet
            if found["url"] and (url := self.url(address := _address(found["url"]), base)):
                return found[0] if url == address else f"url({url})"
            return found[0]

        return _CSS_PART.sub(embedded, text)

    def _load(self, path: str) -> bytes | None:
        if path not in self._files.written or self._uses >= _MOST_USES:
            return None
        if path not in self._loaded:
            try:
                content = self._files.content(path)
                self._loaded[path] = content.head(self._room) if content.size <= self._room else None
            except Refusal:
                self._loaded[path] = None
        if (data := self._loaded[path]) is None or len(data) > self._room:
            return None
        self._room, self._uses = self._room - len(data), self._uses + 1
        return data


def _address(written: str) -> str:
    return (written[4:-1] if written.endswith(")") else written).strip().strip("\"'")


def _resolved(address: str, base: str) -> str:
    """The path from the root. It is only ever looked up among those that the task wrote."""
    path = unquote(re.split("[?#]", address.strip(), maxsplit=1)[0].replace("\\", "/"))
    if not path or path.startswith("//"):
        return ""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(base), path)).lstrip("/")
