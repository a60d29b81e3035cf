"""What a picture is, and how many a run may show. The host reads one's first bytes, and never decodes it."""

import re
from dataclasses import dataclass, field

MOST = 20
MOST_BYTES = 3_750_000  # 5 MB in base64, which is the most that some model APIs take.
MOST_BYTES_IN_ALL = 15_000_000
_KIND = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Output:
    """A picture that a run showed, or that a handler returns: the bytes of a PNG, JPEG, GIF or WebP file."""

    mime: str
    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        """Anything else would reach the model as text, with no word on why it was not shown."""
        if not (isinstance(self.mime, str) and self.mime.startswith("image/")):
            raise ValueError(f'An Output\'s mime is a type such as "image/png", not {self.mime!r:.80}.')
        if not isinstance(self.data, (bytes, bytearray)):
            raise TypeError(f"An Output's data is the bytes of its file, not a {type(self.data).__name__}.")


def picture(data: bytes) -> Output | None:
    """None if it is of another kind. The type comes from the bytes, whatever anyone claims."""
    kind = _KIND.match(data)
    return kind and Output(f"image/{kind.lastgroup}", data)


def fit(outputs: list[Output]) -> bool:
    sizes = [len(each.data) for each in outputs]
    return len(sizes) <= MOST and max(sizes, default=0) <= MOST_BYTES and sum(sizes) <= MOST_BYTES_IN_ALL
