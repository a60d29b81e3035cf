"""Showing pictures: `display`, `plt.show()`, the last expression, and those that calls return."""

import functools
import io
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from coderuntime import pictures
from coderuntime.core.pictures import MOST, MOST_BYTES, Output, picture
from coderuntime.core.wire import frames
from coderuntime.worker import levels
from coderuntime.worker.channel import Channel

_LONGEST_SIDE = 2000  # Pixels. Models scale a larger picture down, or refuse it.
_MOST_FROM_CALLS = MOST // 2  # They are shown unasked, and must leave room for what the snippet chooses.
_MOST_AXES = 1000
_ERROR_CHARS = 300
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, set})
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class _Data(bytes):
    """A picture's bytes, which would fill the model's context if they were printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return pictures.label(self)

    __str__ = __repr__


class Gallery:
    """What the run under way has shown."""

    _channel: Channel

    def __init__(self) -> None:
        self.showed_last = False
        """Whether the last expression was a picture."""
        self._shown: list[Output] = []
        self._notes: set[str] = set()

    def install(self, channel: Channel) -> None:
        """Once the packages are loaded, and before a snippet gets a view of them."""
        self._channel = channel
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            _reroute(pyplot, lambda *_, **__: self._show_open_figures(pyplot))
            _reroute(pyplot.Figure, lambda figure, *_, **__: self._draw(figure))
        if "PIL" in sys.modules:
            _reroute(import_module("PIL.Image").Image, lambda image, *_, **__: self._draw(image))

    def start(self, builtins: dict[str, Any]) -> None:
        self.showed_last = False
        if self._shown or self._notes:
            self._shown, self._notes = [], set()
        if ("display" in builtins) != levels.has("pictures"):
            for name, function in (("display", display), ("__pictures__", as_records)):
                if levels.has("pictures"):
                    builtins[name] = function
                else:
                    builtins.pop(name, None)

    def show(self, value: Any) -> bool:
        """Show the value if it is a picture, or nothing but pictures. Says whether it was."""
        if type(value) in _PLAIN or not levels.has("pictures"):
            return False
        found = _pictures_in(value)
        for each in found:
            if (data := pictures.data_of(each)) is None:
                self._draw(each)
            elif not any(data is earlier.data for earlier in self._shown):  # Its call may have shown it.
                self.send(data)
        return bool(found)

    def show_last(self, value: Any) -> None:
        """The snippet has run to its end, so a value that can't be drawn does not fail it."""
        try:
            self.showed_last = type(value) not in _PLAIN and self.show(value)
        except MemoryError:
            raise
        except Exception as error:
            said = f"{type(error).__name__}: {error}".strip()[:_ERROR_CHARS].rstrip(":. ")
            self._note(f"drawing the last expression raised {said}")

    def receive(self, result: Any) -> Any:
        """Show the pictures in a call's result. Gives what the snippet gets."""
        if not levels.has("pictures"):
            return result
        for record in pictures.records_in(result):
            record["data"] = data = _Data(record["data"])
            if sum(type(each.data) is _Data for each in self._shown) < _MOST_FROM_CALLS:
                self.send(data)
            else:
                self._note(f"only the first {_MOST_FROM_CALLS} from calls are. Pass others to display()")
        return pictures.alone(result)

    def send(self, data: bytes) -> None:
        if why := pictures.refusal(data, self._shown):
            self._note(why)
        elif self._channel.running:
            self._shown += filter(None, [picture(data)])
            self._channel.send(frames.PICTURE, data)

    def _show_open_figures(self, pyplot: Any) -> None:
        try:
            for number in pyplot.get_fignums():
                self._draw(pyplot.figure(number))
        finally:
            pyplot.close("all")

    def _draw(self, drawing: Any) -> None:
        try:
            if len(self._shown) < MOST:
                self.send(_render(drawing, _LONGEST_SIDE))
            else:  # Drawing is slow, and a picture that fitted once meets only the limit on their number.
                self.send(self._shown[0].data)
        finally:  # Also if it can't be drawn, or it would fail each later plt.show() too.
            if not _is(drawing, "PIL.Image", "Image") and (pyplot := sys.modules.get("matplotlib.pyplot")):
                pyplot.close(drawing)

    def _note(self, why: str) -> None:
        if why not in self._notes:
            self._notes.add(why)
            print(pictures.not_shown(why), file=sys.stderr)


gallery = Gallery()


def display(*values: Any, **_: Any) -> None:
    """Show each figure, Pillow image or picture's bytes as an image, and print anything else."""
    for value in values:
        if type(value) in (bytes, _Data) and picture(value):
            value = {"mime": "image/", "data": value}
        if not gallery.show(value):
            print(value)


def abridged(value: Any, encoded: bytes) -> tuple[Any, int]:
    """The value for printing, in which pictures' bytes are labels, and its encoded size without them."""
    if encoded.find(b'"image/') < 0 or not levels.has("pictures"):
        return value, len(encoded)

    def convert(part: Any) -> Any:
        return None if (data := pictures.data_of(part)) is None else {**part, "data": _Data(data)}

    in_base64 = sum(len(each["data"]) for each in pictures.records_in(value)) * 4 // 3
    return pictures.replaced(value, convert), len(encoded) - in_base64


def as_records(value: Any) -> Any:
    """The value with each figure and Pillow image, at its full size, in a form that can leave the worker."""

    def convert(part: Any) -> Any:
        found = (drawing := _drawing(part)) is not None and picture(_render(drawing, None))
        return {"mime": found.mime, "data": found.data} if found else None

    return pictures.replaced(value, convert)


def _reroute(owner: Any, show: Callable[..., None]) -> None:
    original = owner.show

    @functools.wraps(original)
    def by_level(*args: Any, **options: Any) -> Any:
        return (show if levels.has("pictures") else original)(*args, **options)

    owner.show = by_level


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _drawing(value: Any) -> Any:
    """The figure or Pillow image that a value stands for, or None."""
    if type(value) in _PLAIN or type(value) in (dict, list, tuple):
        return None
    if _is(value, "PIL.Image", "Image"):
        return value
    if _is(value, "seaborn._core.plot", "Plot"):
        value = value.plot()
    if _is(value, "seaborn._core.plot", "Plotter"):
        return value._figure
    if _is(value, "matplotlib.axes", "Axes") or _is(value, "seaborn.axisgrid", "_BaseGrid"):
        value = value.figure
    return value.figure if _is(value, "matplotlib.figure", "FigureBase") else None  # A subfigure's is whole.


def _pictures_in(value: Any) -> list[Any]:
    """Each once, if the value is one or a sequence of only such, as `DataFrame.hist` gives."""
    parts = value if type(value) in (list, tuple) else [value]
    if _is(value, "numpy", "ndarray") and value.dtype == object and value.size <= _MOST_AXES:
        parts = list(value.flat)
    found = {}
    for part in parts:
        if (each := _drawing(part) if pictures.data_of(part) is None else part) is None:
            return []
        found[id(each)] = each
    return list(found.values())


def _render(drawing: Any, longest: int | None) -> bytes:
    """As PNG. With `longest`, in at most so many pixels a side, and as JPEG if only that is small enough."""
    if not _is(drawing, "PIL.Image", "Image"):
        dpi = min(drawing.dpi, longest / max(drawing.get_size_inches())) if longest else drawing.dpi
        drawing.savefig(buffer := io.BytesIO(), format="png", dpi=dpi, bbox_inches="tight")
        drawing = import_module("PIL.Image").open(buffer, formats=["PNG"])
        if not longest or (max(drawing.size) <= longest and len(buffer.getvalue()) <= MOST_BYTES):
            return buffer.getvalue()
    image = _eight_bit(drawing)
    if longest and max(image.size) > longest:
        image = image.copy()
        image.thumbnail((longest, longest))
    image.save(buffer := io.BytesIO(), "PNG")
    if longest and buffer.tell() > MOST_BYTES:
        image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def _eight_bit(image: Any) -> Any:
    if image.mode in _PNG_MODES:
        return image
    if image.mode[0] not in "IF":
        return image.convert("RGBA" if image.mode[-1] in "Aa" and image.mode != "LAB" else "RGB")
    image = image.convert("F")  # Converting to "L" would clip all above 255 to white.
    low, high = image.getextrema()
    return image.point(lambda level: (level - low) * (255 / (high - low or 1))).convert("L")
