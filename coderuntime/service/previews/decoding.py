"""A file's bytes as text, in the encoding that a browser would choose."""

import codecs

from coderuntime.capabilities.fs.content import codec_named, searchable
from coderuntime.service.refusals import Refusal

FALLBACK = "cp1252"
# What browsers take these names to mean. A declaration that could be read as ASCII was not in UTF-16.
_MEANT = {
    "ascii": FALLBACK, "iso8859-1": FALLBACK, "shift_jis": "cp932", "gb2312": "gb18030", "gbk": "gb18030",
    "euc_kr": "cp949", "utf-16": "utf-8", "utf-16-le": "utf-8", "utf-16-be": "utf-8",
}  # fmt: skip


def as_text(data: bytes, declared: str | None = None, *, whole: bool = True) -> tuple[str, bool]:
    """The text, and whether its encoding is a guess. Unless `whole`, the last character may be cut."""
    if (codec := searchable(data[:4096], None)) is None:
        raise Refusal(409, "The file holds NUL bytes, so it is not text. Download it.")
    if codec == "utf-8" and declared:
        try:
            codec = _MEANT.get(name := codec_named(declared), name)
        except ValueError:
            raise Refusal(409, f"The file declares an unknown encoding, {declared!r}. Download it.") from None
    errors = "strict" if codec == "utf-8" and not declared else "replace"
    try:
        return codecs.getincrementaldecoder(codec)(errors).decode(data, whole), False
    except UnicodeError:
        return data.decode(FALLBACK, "replace"), True
