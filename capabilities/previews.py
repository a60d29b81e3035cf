"""An approval is for what its preview showed, so a handler makes sure that the preview is still true."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from coderuntime import CapabilityError, Context

_shown: WeakKeyDictionary[Context, str] = WeakKeyDictionary()


def shown(ctx: Context, preview: str) -> str:
    """Remember the call's latest preview. Its handler is given the same `ctx`."""
    _shown[ctx] = preview
    return preview


def confirm(ctx: Context, subject: str, preview_now: Callable[[], str]) -> bool:
    """Whether the call had a preview. Raises if that is no longer the one that it would have."""
    if (preview := _shown.get(ctx)) is not None and preview != preview_now():
        raise outdated(subject)
    return preview is not None


def outdated(subject: str) -> CapabilityError:
    message = f"{subject} changed while this call was under way, so it did nothing. Look again, then retry."
    return CapabilityError(message, retryable=True)
