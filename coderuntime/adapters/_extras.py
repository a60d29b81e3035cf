"""What to say when an adapter's framework is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Put this round the framework's imports."""
    try:
        yield
    except ImportError as error:
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        raise kind(
            f"This adapter needs a recent {extra} ({error}). "
            f"Install it with: pip install 'coderuntime[{extra}]'",
            name=error.name,
        ) from error
