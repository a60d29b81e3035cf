"""Find out whether the application traces with OpenTelemetry, without importing that."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coderuntime.audit.live_spans import LiveSpans

_UNSET = ("ProxyTracerProvider", "NoOpTracerProvider")


def live_spans() -> "LiveSpans | None":
    """None unless it has set a tracer provider, and has not switched our spans off."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = getattr(trace, "get_tracer_provider", lambda: None)()  # Another thread may be importing it.
    if provider is None or type(provider).__name__ in _UNSET:
        return None
    if "coderuntime" in map(
        str.strip, os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").split(",")
    ):
        return None
    from coderuntime.audit.live_spans import spans_for

    return spans_for(provider)
