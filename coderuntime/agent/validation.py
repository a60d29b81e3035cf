"""Checks of the settings that an agent or endpoint is made with."""

import math
from collections.abc import Sequence

from coderuntime import ConfigError


def one_of(name: str, value: str | None, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise ConfigError(f"{name} must be a number above zero, not {value!r}.")
