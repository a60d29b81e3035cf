"""Making room in the context window, by shortening old observations and nothing else."""

import dataclasses
from collections.abc import Sequence

from coderuntime.agent import prompts
from coderuntime.agent.model import Message

_KEPT_CHARS = 200
# An edit forfeits the prompt cache, so each one frees enough room for many more steps.
REFILL = 0.6
HIGH_WATER = 0.85


def shorten(message: Message) -> Message:
    closing = "\n</tool_response>" if message.content.startswith("<tool_response>") else ""
    return dataclasses.replace(message, content=message.content[:_KEPT_CHARS] + prompts.COMPACTED + closing)


def choose(messages: Sequence[Message], excess_chars: float) -> list[int]:
    """The observations to shorten, oldest first. The newest, not yet seen, go only if no other is left."""
    unseen = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    chosen: list[int] = []
    for index, message in enumerate(messages):
        if excess_chars <= 0 or (index == unseen and chosen):
            break
        saved = len(message.content) - len(shorten(message).content)
        if message.observed and saved > 0:
            chosen.append(index)
            excess_chars -= saved
    return chosen
