"""Answer the requests that paused tasks wait on."""

from fastapi import Response

from coderuntime.service.models import Decision
from coderuntime.service.routes.common import Approver, Served, api_router
from coderuntime.service.routes.tasks import Task, task_reply

router = api_router()


@router.post("/tasks/{task_id}/approvals/{request_id}", response_model=Task)
def decide(service: Served, caller: Approver, task_id: str, request_id: str, body: Decision) -> Response:
    """Answer one of `pending`. The log names the token's holder as `by`."""
    service.decide(task_id, request_id, body, caller.name)
    return task_reply(service, service.task(task_id))
