"""`caps.llm` and `caps.agent`: a snippet puts a question to the model, or hands a task to a sub-agent."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from coderuntime import Capability, CapabilityError, Context
from coderuntime.agent import replies
from coderuntime.agent.meter import Meter
from coderuntime.agent.model import Message, Model, ModelError, Request
from coderuntime.agent.outcome import AgentResult

# Each question checks the budget before it is sent, so this also bounds how far `.map` can overshoot it.
_QUESTIONS_AT_ONCE = 8


def llm(model: Model, meter_of: Callable[[Context], Meter]) -> Capability:
    capability = Capability("llm", "A language model.", concurrency=_QUESTIONS_AT_ONCE)

    @capability.action(effect="external")
    async def ask(prompt: str, ctx: Context) -> str:
        """Put one question to the model. It sees only `prompt`, so include the text to judge."""
        meter = meter_of(ctx)
        if spent := meter.exhausted():
            raise CapabilityError(spent)
        try:
            reply = await replies.ask(model, Request("", [Message("user", prompt)], conceal=ctx.conceal))
        except ModelError as error:
            raise CapabilityError(
                "The prompt is too long: send a slice." if error.overflow else str(error)
            ) from None
        meter.add(reply.usage)
        ctx.note(usage=dataclasses.asdict(reply.usage))
        if reply.stop != "end":
            why = "refused" if reply.stop == "refusal" else "was cut off. Ask for a shorter answer"
            raise CapabilityError(f"The model {why}.")
        return reply.text

    return capability


def agent(delegate: Callable[[Context, str, dict[str, Any]], Awaitable[AgentResult]]) -> Capability:
    capability = Capability("agent", "Sub-agents with your rights and budget.")

    @capability.action(effect="external")
    async def run(task: str, ctx: Context, inputs: dict[str, Any] | None = None) -> str:
        """Have a fresh agent do `task`, and return its answer. `inputs` become its variables."""
        result = await delegate(ctx, task, inputs or {})
        ctx.note(usage=dataclasses.asdict(result.usage), stop_reason=result.stop_reason)
        if result.answer is None:
            raise CapabilityError(
                f"The sub-agent stopped ({result.stop_reason}). {result.error} What it did so far stands."
            )
        return result.answer

    return capability
