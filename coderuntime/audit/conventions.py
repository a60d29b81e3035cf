"""What spans are called and carry, live or exported: OpenTelemetry's conventions for generative AI."""

from collections.abc import Mapping
from typing import Any

from coderuntime.audit.display import shown

Attributes = dict[str, Any]
RUN = "run"
"""The conventions have no name for a snippet."""
_CALL_FACTS = (
    *("call", "line", "resources", "effect", "decision", "rule", "approved", "by", "status"),
    *("refused_by", "resources_cut"),
)


def of_call(session: str, row: Mapping[str, Any]) -> tuple[str, Attributes]:
    """`row` is a `CallView.row()`, or as much of one as is known."""
    attributes = {f"coderuntime.{name}": row.get(name) for name in _CALL_FACTS}
    attributes |= {"gen_ai.tool.name": row["name"], "gen_ai.tool.type": "function"}
    attributes["gen_ai.tool.call.id"] = f"{session}:{row['call']}"
    return _operation("execute_tool", row["name"], attributes)


def call_failure(status: str) -> str:
    return status if status in ("error", "denied", "invalid", "unknown") else ""


def of_chat(model: str) -> tuple[str, Attributes]:
    return _operation("chat", model, {"gen_ai.request.model": model})


def of_agent(model: str) -> tuple[str, Attributes]:
    return _operation("invoke_agent", "", {"gen_ai.request.model": model})


def of_usage(usage: Mapping[str, Any]) -> Attributes:
    return {f"gen_ai.usage.{name}": usage.get(name) for name in ("input_tokens", "output_tokens")}


def of_labels(labels: Mapping[str, str]) -> Attributes:
    return {f"coderuntime.label.{name}": value for name, value in labels.items()}


def finished(session: str, attributes: Attributes, failure: str = "") -> Attributes:
    """With what every span has, masked, and in the types that a span can hold."""
    attributes = {
        **attributes,
        "session.id": session,
        "gen_ai.conversation.id": session,
        "error.type": failure,
    }
    kept = {shown(name): _attribute(each) for name, each in attributes.items()}
    return {name: each for name, each in kept.items() if each not in (None, "", [])}


def _operation(name: str, subject: str, attributes: Attributes) -> tuple[str, Attributes]:
    return shown(f"{name} {subject}".strip(), 200), {"gen_ai.operation.name": name, **attributes}


def _attribute(value: Any) -> Any:
    if type(value) is list:
        return [shown(str(each)) for each in value[:100]]
    if type(value) is int and abs(value) >= 1 << 63:
        return None
    return shown(value) if type(value) is str else value if type(value) in (bool, int, float) else None
