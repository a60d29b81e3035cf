"""The bytes of the pictures that a task's events refer to."""

from fastapi import Response

from coderuntime.service import task_pictures
from coderuntime.service.routes.common import Seen, Served, api_router

router = api_router()


@router.get(
    "/tasks/{task_id}/pictures/{sha256}",
    response_class=Response,
    responses={200: {"content": {"image/*": {}}}},
)
def get_picture(service: Served, access: Seen, task_id: str, sha256: str) -> Response:
    """A PNG, JPEG, GIF or WebP file, from the moment that it is drawn."""
    task = access.task(task_id)
    shown = task_pictures.find(service.store, service.logs.log(task.session_id), task, sha256)
    return Response(shown.data, media_type=shown.mime)
