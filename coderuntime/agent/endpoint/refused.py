"""Going on without pictures that an endpoint won't take: its model reads only text, or one is broken."""

import dataclasses
import re
from collections.abc import Collection

from coderuntime import Output
from coderuntime.agent import compaction, prompts
from coderuntime.agent.endpoint.failures import RequestFailed
from coderuntime.agent.model import Request

_MOST_KEPT = 10_000
_NAMED = re.compile(r"[ (](image|multi-?modal)", re.I)


class RefusedPictures:
    """Each is remembered by itself, so that a broken one does not blind the model to later ones."""

    def __init__(self) -> None:
        self._known: set[int] = set()

    def left_out(self, request: Request) -> Request:
        """The request without those that were refused before."""
        return _without(request, [each for each in pictures_of(request) if hash(each) in self._known])

    def remember(self, request: Request) -> None:
        if len(self._known) > _MOST_KEPT:
            self._known.clear()
        self._known.update(map(hash, pictures_of(request)))


def pictures_of(request: Request) -> list[Output]:
    return [each for message in request.messages for each in message.outputs]


def may_be_cause(request: Request, failure: RequestFailed) -> bool:
    """Servers word it in many ways, and some answer 404 or 500."""
    if failure.overflow or not pictures_of(request):
        return False
    return failure.status in (400, 415, 422) or bool(_NAMED.search(str(failure)))


def text_only(request: Request) -> Request:
    return _without(request, pictures_of(request))


def _without(request: Request, unwanted: Collection[Output]) -> Request:
    if not unwanted:
        return request
    messages = [
        compaction.drop_pictures(message, prompts.IMAGES_REFUSED)
        if any(each in unwanted for each in message.outputs)
        else message
        for message in request.messages
    ]
    return dataclasses.replace(request, messages=messages, edited=len(messages))
