"""Pictures as the Pillow images that smolagents needs. This is the one place where the host decodes any."""

import io
from typing import Any

from PIL import Image

from coderuntime import pictures

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")  # Left to guess, Pillow would try dozens of decoders.
_MOST_PIXELS = 25_000_000


def opened(data: bytes) -> Image.Image:
    """Raises ValueError, in words for the model."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= _MOST_PIXELS:
            image.load()
            return image.convert("RGB") if image.mode == "CMYK" else image  # smolagents saves it as PNG.
    except Image.DecompressionBombError:
        pass
    except Exception:
        raise ValueError("it is not a sound PNG, JPEG, GIF or WebP file") from None
    raise ValueError(f"it has over {_MOST_PIXELS:,} pixels. Make it smaller")


def all_opened(files: list[bytes]) -> tuple[list[Image.Image], str]:
    """Those that open within the limit on pixels, which is for all together, and a note on any other."""
    images: list[Image.Image] = []
    note = ""
    for data in files:
        try:
            if sum(each.width * each.height for each in images) > 3 * _MOST_PIXELS:
                raise ValueError("those before it have too many pixels. Show it in another step")
            images.append(opened(data))
        except ValueError as error:
            note = pictures.not_shown(str(error))
    return images, note


def with_images(value: Any) -> Any:
    """The value with an image in place of each picture. Raises ValueError."""
    if not (records := pictures.records_in(value)):
        return value
    images, note = all_opened([each["data"] for each in records])
    if note:
        raise ValueError(note)
    left = iter(images)
    return pictures.replaced(value, lambda part: None if pictures.data_of(part) is None else next(left))
