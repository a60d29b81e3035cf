"""Types of the author's own, and the plain values that stand for them in a snippet."""

from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeVar

from coderuntime.core.errors import ConfigError
from coderuntime.core.wire import conversions

T = TypeVar("T")

# The encoder writes these and their subclasses before it looks for a conversion.
_CROSSING = (
    str, int, float, complex, bytes, bytearray, Decimal, Fraction, date, time, timedelta,
    dict, list, tuple, set, frozenset, type(None),
)  # fmt: skip
_TABLES = {"numpy", "pandas"}
FROM_PLAIN: dict[type, Callable[[Any], Any]] = {}


def register_converter(
    kind: type[T], plain: Any, *, to_plain: Callable[[T], Any], from_plain: Callable[[Any], T] | None = None
) -> None:
    """Let values of `kind` cross as values of the type hint `plain`, in this whole process.

    `to_plain` converts results, those of subclasses too. `from_plain` builds a parameter of exactly this
    type, and raises ValueError to refuse it. Register a type before the actions whose hints name it.
    """
    if not isinstance(kind, type) or kind is object or getattr(kind, "_is_protocol", False):
        raise ConfigError(f"register_converter takes a class that values inherit from, not {kind!r}.")
    for base in kind.__mro__:
        if base in _CROSSING or base.__module__.partition(".")[0] in _TABLES:
            raise ConfigError(
                f"{kind.__name__} crosses as the {base.__name__} that it is, so its converter would not run. "
                "Convert it in the handler."
            )
    if plain is kind or not (callable(to_plain) and (from_plain is None or callable(from_plain))):
        raise ConfigError(
            f"The converter of {kind.__name__} needs the type that snippets see, and functions, as in "
            f"register_converter({kind.__name__}, str, to_plain=str, from_plain={kind.__name__})."
        )
    conversions.REGISTERED[kind] = conversions.Conversion(to_plain, plain)
    conversions.conversion_of.cache_clear()
    FROM_PLAIN.pop(kind, None)
    if from_plain is not None:
        FROM_PLAIN[kind] = from_plain
