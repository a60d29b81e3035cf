"""What to say when an adapter's framework is not installed, or has changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from coderuntime import ConfigError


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


def private(package: str, owner: object, name: str) -> Any:
    """An attribute that the framework does not promise to keep."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise unfit(package, name) from None


def unfit(package: str, lacking: str) -> ConfigError:
    return ConfigError(
        f"This version of {package} lacks {lacking}, which the adapter needs, so no snippet was run. "
        "Upgrade coderuntime, or install the version that its docs/integrations.md names."
    )
