"""Real pictures made without Pillow, and a capability that returns them."""

import base64
import struct
import zlib

from coderuntime import Capability, Output


def png(shade=0, padding=0):
    """One grey pixel. `padding` bytes follow its end, where decoders do not look."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes([0, shade])))
    return b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b"") + bytes(padding)


def dot(shade=0, padding=0):
    return Output("image/png", png(shade, padding))


def encoded(shade=0):
    return base64.b64encode(png(shade)).decode()


def showing(*shades):
    """A snippet that shows a picture for each shade."""
    return f"display(*{[png(shade) for shade in shades]!r})"


def camera():
    cap = Capability("camera")

    @cap.action(effect="read")
    def snap(shade: int = 0, padding: int = 0) -> Output:
        return dot(shade, padding)

    @cap.action(effect="read")
    def album() -> dict:
        return {"title": "Two", "pages": [{"photo": dot(1)}, (dot(2),)]}

    @cap.action(effect="read")
    def claim(mime: str, data: bytes) -> Output:
        return Output(mime, data)

    @cap.action(effect="read")
    def measure(photo: Output) -> int:
        return len(photo.data)

    @cap.action(effect="read", sensitive=["return"])
    def passport() -> Output:
        return dot(77)

    @cap.action
    def publish() -> None:
        pass

    return cap
