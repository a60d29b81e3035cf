"""An HTML file, parsed and written out again without what could connect or run.

A browser's policy does not stop a hint to connect early, a link or a nested document from opening a
connection. Nothing that could begin a tag leaves here, except in the tags that this module writes. So even
where a browser would have parsed the file otherwise, it finds no tag or attribute that was not looked at.
"""

import re
from html import escape, unescape
from html.parser import HTMLParser

from coderuntime.service.previews.decoding import as_text
from coderuntime.service.previews.embedding import Embedder

_DECLARED = re.compile(
    rb"""<(?:meta\s[^<>]{0,300}?charset|\?xml\s[^<>]{0,99}?encoding)\s*=\s*["']?\s*([\w.:-]{1,40})""", re.I
)
_NAME = re.compile(r"[a-z_][a-z0-9_:.-]*")
_COMMENT_END = re.compile("--!?>")
_LEFT_OUT = frozenset(
    {"script", "link", "meta", "base", "iframe", "frame", "fencedframe", "portal", "object", "embed"}
    | {"set", "animate", "plaintext", "noembed", "noframes"}  # The first two can give an element an address.
)
_UNSEEN = ("script", "iframe", "noembed", "noframes")
_SOURCES = ("src", "poster", "background")
_ADDRESSES = ("srcdoc", "srcset", "imagesrcset", "ping", "action", "formaction", "attributionsrc", "manifest")


def decoded(data: bytes) -> str:
    declared = _DECLARED.search(re.sub(rb"<!--.*?(?:-->|\Z)", b"", data[:8192], flags=re.DOTALL))
    return as_text(data, declared[1].decode() if declared else None)[0]


def rewritten(html: str, path: str, embedder: Embedder) -> str:
    writer = _Writer(path, embedder)
    # The tag ends the last text. One that the file left open is dropped, as in a browser: `close` would try
    # it again from each `<`, in quadratic time.
    writer.feed(html + "</meta>")
    return "".join(writer.parts)


class _Writer(HTMLParser):
    CDATA_CONTENT_ELEMENTS = (*_UNSEEN, "style", "xmp", "title", "textarea")  # type: ignore[misc]
    RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]

    def __init__(self, path: str, embedder: Embedder) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._path, self._embedder = path, embedder

    def parse_comment(self, i: int, report: bool = True) -> int:
        """As a browser does, for which `<!-->` is a whole comment."""
        found = _COMMENT_END.search(self.rawdata, i + 2)
        return found.end() if found else -1

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """A browser takes `<![` for the start of a comment. Older Pythons raise."""
        return self.parse_bogus_comment(i)

    def handle_decl(self, decl: str) -> None:
        self.parts.append(f"<!{escape(decl, quote=False)}>")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]], ending: str = "") -> None:
        given = {name: value or "" for name, value in reversed(attrs)}  # Of two, the first counts.
        if tag == "link" and given.get("rel", "").lower().split() == ["stylesheet"]:
            sheet = self._embedder.stylesheet(given.get("href", ""), self._path)
            self.parts.append(f'<style media="{escape(given.get("media", "all"))}">{_style(sheet)}</style>')
        elif tag not in _LEFT_OUT and _NAME.fullmatch(tag):
            if tag == "img" and "src" not in given and (choices := given.get("srcset", "").split()):
                given["src"] = choices[0].rstrip(",")
            kept = ((name, self._value(tag, name, value)) for name, value in reversed(given.items()))
            written = "".join(f' {name}="{escape(value)}"' for name, value in kept if value is not None)
            self.parts.append(f"<{_renamed(tag)}{written}{ending}>")

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs, "/")

    def handle_endtag(self, tag: str) -> None:
        if tag not in _LEFT_OUT and _NAME.fullmatch(tag):
            self.parts.append(f"</{_renamed(tag)}>")

    def handle_data(self, data: str) -> None:
        if (within := self.cdata_elem) == "style":
            css = data.replace("<![CDATA[", "").replace("]]>", "")  # As SVG has it.
            self.parts.append(_style(self._embedder.css(css, self._path)))
        elif within not in _UNSEEN:
            self.parts.append(
                escape(unescape(data) if within in ("title", "textarea") else data, quote=False)
            )

    def _value(self, tag: str, name: str, value: str) -> str | None:
        """None leaves the attribute out."""
        if not _NAME.fullmatch(name) or name in _ADDRESSES or name.startswith("on"):
            return None
        is_link = name.rpartition(":")[2] == "href"
        if name in _SOURCES or (is_link and tag in ("image", "feimage") and not value.startswith("#")):
            return self._embedder.url(value, self._path)
        if is_link:
            return value if value.startswith("#") else None
        return self._embedder.css(value, self._path) if name == "style" else value


def _renamed(tag: str) -> str:
    """A browser would show the escapes inside an `xmp`."""
    return "pre" if tag == "xmp" else tag


def _style(css: str) -> str:
    """Only a `<` that could begin a tag is respelled, so that `(width < 40em)` still compares."""
    return re.sub(r"<(?=[A-Za-z/!?]|\Z)", r"\\3c ", css)
