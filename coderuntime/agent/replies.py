"""Asking a model, and judging whether its reply can be acted on."""

import dataclasses

from coderuntime import AuditError
from coderuntime.agent import markup, prompts
from coderuntime.agent.arguments import argument_text
from coderuntime.agent.meter import measured
from coderuntime.agent.model import Model, ModelError, Reply, Request, ToolCall
from coderuntime.agent.transcript import Transcript
from coderuntime.api.awaiting import call
from coderuntime.text import visible


async def ask(model: Model, request: Request) -> Reply:
    """A reply with its usage counted, its reasoning apart from its text, and a unique id on each call."""
    try:
        reply = await call(model.complete, request)
    except (ModelError, AuditError):
        raise
    except Exception as error:
        said = visible(str(error), one_line=True)[:300]
        raise ModelError(f"The model raised {type(error).__name__}: {said}") from error
    if not isinstance(reply, Reply):
        raise ModelError(f"The model's complete() returned {type(reply).__name__}. It must return a Reply.")
    thought, text = markup.split_reasoning(reply.text)
    taken = {""} | {earlier.id for message in request.messages for earlier in message.calls}
    calls = []
    for index, made in enumerate(reply.calls):
        call_id = f"call_{len(request.messages)}_{index}" if made.id in taken else made.id
        calls.append(ToolCall(made.name, argument_text(made.arguments), call_id))
        taken.add(call_id)
    tidy = Reply(text, tuple(calls), reply.stop, reply.usage, reply.reasoning or thought, reply.native)
    return dataclasses.replace(tidy, usage=measured(request, tidy))


def problem(reply: Reply, transcript: Transcript) -> str | None:
    """What to tell the model if nothing in its reply may be run or taken as the answer."""
    if reply.stop == "refusal":
        return prompts.REFUSED
    if reply.stop == "length":
        return prompts.CUT_OFF
    if not reply.calls and not reply.text.strip() and reply.stop != "pause":
        return prompts.EMPTY
    try:
        transcript.mode.acts(reply, transcript.calls_tools)
    except markup.CutOff:
        return prompts.CUT_OFF
    return None
