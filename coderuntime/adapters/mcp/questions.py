"""An approval request as an elicitation, and the client's answer as an approval."""

from mcp import types

from coderuntime import Approval, ApprovalRequest
from coderuntime.text import visible

_CHANNEL = "mcp elicitation"
_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Allow", "default": True}},
}

CANNOT_ASK = Approval(False, None, "this MCP client can't ask its user (it has no elicitation)", _CHANNEL)
NO_ANSWER = Approval(False, None, "the MCP client gave no answer", _CHANNEL)
# The official clients give up on a tool call after this many rounds, and the model would see no result.
MOST_ROUNDS = 10
TOO_MANY = Approval(
    False, None, f"a snippet can ask only {MOST_ROUNDS} times. Do the rest in another", _CHANNEL
)


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def question(request: ApprovalRequest) -> types.ElicitRequestFormParams:
    """The host's facts come first. What the snippet chose stays on its own line, so it can't pose as one."""
    lines = [f"Allow {request.name}?"]
    lines += [f"On: {resource}" for resource in dict.fromkeys(request.resources)]
    lines += [f"Rule: {request.rule}", *([f"Why: {request.reason}"] if request.reason else [])]
    lines += [f"{name} = {value!r}" for name, value in request.args.items()]
    lines += [f"Line {request.line}: {request.source}"] if request.source else []
    message = "\n".join(_cut(visible(line, one_line=True), 1000) for line in lines)
    if request.preview:
        message += "\n\n" + "\n".join(
            f"| {line}" for line in _cut(visible(request.preview), 4000).split("\n")
        )
    return types.ElicitRequestFormParams(message=message, requested_schema=_SCHEMA)


def approval(answer: object, client: str) -> Approval:
    if not isinstance(answer, types.ElicitResult):
        return NO_ANSWER
    approved = answer.action == "accept" and (answer.content or {}).get("approve", True) is True
    return Approval(approved, f"the user of {client}", "", _CHANNEL)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [and {len(text) - limit:,} more characters]"
