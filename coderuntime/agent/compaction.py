"""Making room in the context window, by shortening old observations and nothing else."""

import dataclasses
from collections.abc import Sequence

from coderuntime.agent import prompts
from coderuntime.agent.meter import message_chars
from coderuntime.agent.model import Message
from coderuntime.core.pictures import fit

_KEPT_CHARS = 200
# An edit forfeits the prompt cache, so each one frees enough room for many more steps.
REFILL = 0.6
HIGH_WATER = 0.85


def shorten(message: Message) -> Message:
    closing = "\n</tool_response>" if message.content.startswith("<tool_response>") else ""
    content = message.content[:_KEPT_CHARS] + prompts.COMPACTED + closing
    return dataclasses.replace(message, content=content, outputs=())


def drop_pictures(message: Message, note: str) -> Message:
    return dataclasses.replace(message, content=f"{message.content}\n{note}", outputs=())


def old_pictures(messages: Sequence[Message]) -> list[int]:
    """The messages that must lose their pictures, so that a request has no more than one run may show.

    Those that the model has seen are then cut to half of that, since each edit forfeits the prompt cache.
    """
    having = [index for index, message in enumerate(messages) if message.outputs]

    def fits(indexes: list[int], times: int) -> bool:
        return fit([each for index in indexes for each in messages[index].outputs] * times)

    if fits(having, 1):
        return []
    unseen = _unseen(messages)
    dropped = []
    while having and not fits(having, 2 if having[0] < unseen else 1):
        dropped.append(having.pop(0))
    return dropped


def choose(messages: Sequence[Message], excess_chars: float) -> list[int]:
    """The observations to shorten, oldest first. The newest, not yet seen, go only if no other is left."""
    unseen = _unseen(messages)
    chosen: list[int] = []
    for index, message in enumerate(messages):
        if excess_chars <= 0 or (index == unseen and chosen):
            break
        saved = message_chars([message]) - message_chars([shorten(message)])
        if message.observed and saved > 0:
            chosen.append(index)
            excess_chars -= saved
    return chosen


def _unseen(messages: Sequence[Message]) -> int:
    """Where the model last spoke."""
    return max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
