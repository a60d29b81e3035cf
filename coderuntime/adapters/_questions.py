"""Requests for approval and their answers, as the JSON that a framework stores and an application reads."""

from collections.abc import Mapping
from typing import Any

from coderuntime import Approval, Result
from coderuntime.serialize import request_to_json

KIND = "coderuntime.approval"
HOW = (
    'Answer each request by its id: {"approvals": {ID: True}}, or False, or {"approved": True, "by": "ada"}.'
)


def question(result: Result) -> dict[str, Any]:
    return {"type": KIND, "requests": [request_to_json(each) for each in result.pending], "how": HOW}


def answers_in(value: object, channel: str, by: str | None = None) -> dict[str, Approval]:
    """By request id. Only a real True or False counts, so anything else leaves its request waiting.

    `by` is who the framework says is answering. An answer that names someone else is taken at its word.
    """
    given = value.get("approvals") if isinstance(value, Mapping) else None
    found = {}
    for id, answer in given.items() if isinstance(given, Mapping) else ():
        if isinstance(answer, Approval):
            answer = {"approved": answer.approved, "by": answer.by, "reason": answer.reason}
        said = answer if isinstance(answer, Mapping) else {"approved": answer}
        if type(said.get("approved")) is bool:
            found[str(id)] = Approval(
                said["approved"], said.get("by") or by, said.get("reason") or "", channel
            )
    return found
