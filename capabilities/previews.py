"""An approval is for what its preview showed, so a handler makes sure that the preview is still true."""

import hashlib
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


def change_notice(ctx: Context, facts: object) -> str:
    """For a preview that does not show `facts`: a line, once they differ from those first asked about."""
    now = _digest(facts)
    name = f"asked-{_digest(ctx.call_id)}"  # The answer may come to another host.
    try:
        with ctx.storage.open(name) as first:
            if first.read() == now.encode():
                return ""
    except FileNotFoundError:
        ctx.storage.write(name, [now.encode()])
        return ""
    return f"(the files have changed since this was first asked; their digest is now {now})\n"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def outdated(subject: str) -> CapabilityError:
    message = f"{subject} changed while this call was under way, so it did nothing. Look again, then retry."
    return CapabilityError(message, retryable=True)
