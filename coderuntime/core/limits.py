"""What one run may use."""

import math
from dataclasses import dataclass, fields

from coderuntime.core.errors import ConfigError

MIB = 1 << 20
_DEEPEST = 200  # Encoding a value recurses, and must stay clear of the interpreter's own limit.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Time and calls count per run. Memory counts above the worker's size at start."""

    cpu_seconds: float = 30
    wall_seconds: float = 120
    memory_mb: int = 512
    calls: int = 10_000
    concurrency: int = 64
    output_chars: int = 1_000_000
    observation_chars: int = 8_000
    code_bytes: int = MIB
    value_bytes: int = 64 * MIB
    depth: int = 100
    log_mb: int = 4096
    """For the whole session, with the values that are stored beside its log."""
    threads: int = 64
    """Those that native code has at one time."""
    disk_mb: int = 4096
    """For temporary files and those being written, and again for staged ones."""
    checkpoint_mb: int = 256
    """For one copy of the session's variables. With 0, none is stored."""

    def __post_init__(self) -> None:
        for name in _NAMES:
            value = getattr(self, name)
            whole = not name.endswith("_seconds")
            fits = type(value) in ((int,) if whole else (int, float)) and 0 <= value < math.inf
            if not fits or (value == 0 and name not in ("calls", "threads", "checkpoint_mb")):
                wanted = "whole number" if whole else "finite number"
                raise ConfigError(f"The limit {name} must be a {wanted} above zero, not {value!r}.")
        if self.depth > _DEEPEST:
            raise ConfigError(f"The limit depth can be at most {_DEEPEST}, not {self.depth}.")

    def narrow(self, other: "Limits") -> "Limits":
        """The lower of each pair of limits."""
        return Limits(**{name: min(getattr(self, name), getattr(other, name)) for name in _NAMES})


_NAMES = tuple(field.name for field in fields(Limits))
