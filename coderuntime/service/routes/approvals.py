"""Answer the requests that paused tasks wait on."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime import CodeRuntimeError
from coderuntime.service.models import Decision, Name, RequestBody
from coderuntime.service.refusals import Refusal, refusal_for
from coderuntime.service.routes.common import Approver, Seen, Served, api_router, reply
from coderuntime.service.routes.tasks import Task, task_reply

router = api_router()


class Answer(Decision):
    task_id: Name
    request_id: Name


class Answers(RequestBody):
    answers: Annotated[list[Answer], Field(min_length=1, max_length=200)]


class AnswerResult(BaseModel):
    task_id: str
    request_id: str
    status: int = Field(description="What a request with only this answer would have got.")
    detail: str | None = Field(description="Why the answer was not taken.")


class AnswerResults(BaseModel):
    results: list[AnswerResult]


@router.post("/tasks/{task_id}/approvals/{request_id}", response_model=Task)
def decide(
    service: Served, access: Seen, caller: Approver, task_id: str, request_id: str, body: Decision
) -> Response:
    """Answer one of `pending`. The log names the token's holder as `by`."""
    (fault,) = service.decide(access.task(task_id).id, [(request_id, body)], caller.name)
    if fault is not None:
        raise fault
    return task_reply(service, access, task_id)


@router.post("/approvals", response_model=AnswerResults)
def decide_several(service: Served, access: Seen, caller: Approver, body: Answers) -> Response:
    """Answer requests of any tasks. Each answer stands or fails alone, so read `results`."""
    by_task: dict[str, list[tuple[str, Decision]]] = {}
    for each in body.answers:
        by_task.setdefault(each.task_id, []).append((each.request_id, each))
    faults = {}
    for task_id, answers in by_task.items():
        try:
            faults[task_id] = iter(service.decide(access.task(task_id).id, answers, caller.name))
        except (Refusal, CodeRuntimeError) as error:
            faults[task_id] = iter([error] * len(answers))
    return reply({"results": [_result(each, next(faults[each.task_id])) for each in body.answers]})


def _result(answer: Answer, fault: Exception | None) -> dict[str, object]:
    refusal = None if fault is None else refusal_for(fault)
    said = {"status": refusal.status, "detail": str(refusal)} if refusal else {"status": 200, "detail": None}
    return {"task_id": answer.task_id, "request_id": answer.request_id, **said}
