"""Messages for the application's own logging, under the `coderuntime` logger. Nothing is configured."""

import functools
import sys
from typing import Any

_INFO = 20


class _Silent:
    def __getattr__(self, level: str) -> Any:
        return lambda *args, **fields: None


def logger(name: str = "coderuntime") -> Any:
    """A structlog logger that hands its fields to the standard library as `extra`."""
    try:
        return _load(name)
    except Exception:  # No descriptor is left to import with, say. Reporting must not add a failure.
        return _Silent()


@functools.cache
def _load(name: str) -> Any:
    import logging

    import structlog

    return structlog.wrap_logger(
        logging.getLogger(name),
        processors=[structlog.stdlib.render_to_log_kwargs],
        wrapper_class=structlog.stdlib.BoundLogger,
    )


def audit_logger() -> Any:
    """The logger for audit events, or None unless the application listens to it at INFO."""
    logging = sys.modules.get("logging")
    if logging is None or not logging.getLogger("coderuntime.audit").isEnabledFor(_INFO):
        return None
    return logger("coderuntime.audit")
