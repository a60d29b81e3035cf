"""Reading a response within a size cap, and giving it to a snippet as text, JSON or bytes."""

import json
import zlib
from collections.abc import AsyncIterator, Callable
from email.message import Message
from typing import IO, Any

from coderuntime import CapabilityError
from coderuntime.text import Scrubber, marked_encoding, to_text

# UTF-32 comes first, since its mark starts as UTF-16's does.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_UNMARKED = {"utf16": "utf-16-le", "utf32": "utf-32-le", "utf8sig": "utf-8"}  # These would add a mark.


async def read(chunks: AsyncIterator[bytes], encoding: str, limit: int, body: IO[bytes]) -> None:
    """Decompress into `body`. httpx would expand a small chunk whole before we could count it."""
    encoding = encoding.strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise CapabilityError(
            f"The response has the content encoding {encoding[:40]!r}, which was not asked for."
        )
    packed, received = encoding not in ("", "identity"), 0
    inflater = None
    async for chunk in chunks:
        received += len(chunk)
        if not packed:
            body.write(chunk)
        while packed and chunk and body.tell() <= limit:
            if inflater is None or inflater.eof:  # A gzip body may have several members.
                bare = encoding == "deflate" and chunk[0] & 0xF != 8  # Some servers leave out zlib's header.
                inflater = zlib.decompressobj(-zlib.MAX_WBITS if bare else zlib.MAX_WBITS | 32)
            try:
                body.write(inflater.decompress(chunk, limit + 1 - body.tell()))
            except zlib.error:
                raise CapabilityError(f"The response is not valid {encoding} data.") from None
            chunk = inflater.unused_data
        if body.tell() > limit or received > 2 * limit + 1024:
            raise CapabilityError(
                f"The response is larger than {limit:,} bytes. Ask for less, such as one page."
            )
    if inflater is not None and not inflater.eof:
        raise CapabilityError(f"The response's {encoding} data is cut short.", retryable=True)


def interpret(
    body: bytes, content_type: str, scrubber: Scrubber, parse: Callable[[str], Any]
) -> tuple[str | None, Any, bytes | None]:
    """The body as (text, JSON, bytes). What doesn't decode exactly is bytes, never garbled text."""
    encoding, scrub = marked_encoding(body) or _charset(content_type), scrubber.scrub
    try:
        # These codecs are not character sets, and some take quadratic time.
        if any(word in encoding for word in ("idna", "puny", "escape")):
            raise LookupError(encoding)
        text = scrub(to_text(body, encoding))
    except (LookupError, ValueError):
        return None, None, scrub(body)
    if "\0" in text:
        return None, None, scrub(body)
    if "json" not in content_type.lower() and text.lstrip()[:1] not in ("{", "["):
        return text, None, None
    try:
        value = parse(text)
        if scrubber and scrub(plain := json.dumps(value)) != plain:  # An echo spelled with \u escapes.
            return scrub(plain), parse(scrub(plain)), None
    except (ValueError, RecursionError):
        return text, None, None
    return text, value, None


def spelling(start: bytes, content_type: str) -> dict[str, str]:
    """What turns the text of a body that began so back into its bytes: `(mark + text).encode(encoding)`."""
    for encoding in _MARKED:
        if start.startswith("\ufeff".encode(encoding)):
            return {"mark": "\ufeff", "encoding": encoding}
    charset = _charset(content_type)
    return {"mark": "", "encoding": _UNMARKED.get(charset.replace("-", ""), charset)}


def _charset(content_type: str) -> str:
    header = Message()
    header["content-type"] = content_type
    return header.get_content_charset("utf-8")
