import asyncio
import gc
import itertools
from base64 import b64encode
from datetime import date

import pytest
from adapters.contract import ANYTHING, Contract, calls, last_events, run_documented, shop
from adapters.pausing import Pausing
from drawn import encoded
from pydantic import BaseModel
from sessions import eventually

from coderuntime import ConfigError, Policy

agents = pytest.importorskip("agents", reason="needs the extra openai-agents")

from agents import Agent, RunContextWrapper, Runner, function_tool  # noqa: E402
from agents.testing import ScriptedModel, assistant_message, function_call  # noqa: E402

from coderuntime.adapters.openai_agents import CodeTool  # noqa: E402

agents.set_tracing_disabled(True)
pytestmark = pytest.mark.usefixtures("offline")
numbers = itertools.count()


def scripted_model(*snippets, answer="done"):
    arguments = [{"code": each} if isinstance(each, str) else each for each in snippets]
    turns = [[function_call("run_python", each, call_id=f"c{next(numbers)}")] for each in arguments]
    return ScriptedModel([*turns, [assistant_message(answer)]])


async def aconverse(tool, snippets, context=None):
    agent = Agent(name="test", model=scripted_model(*snippets), tools=[tool])
    result = await Runner.run(agent, "Go.", context=context, max_turns=20)
    assert result.final_output == "done"
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


def converse(tool, snippets, context=None):
    return asyncio.run(aconverse(tool, snippets, context))


class TestContract(Contract):
    def picture(self, data):
        return agents.ToolOutputImage(image_url=f"data:image/png;base64,{b64encode(data).decode()}")

    converse = staticmethod(converse)

    def adapter(self, functions, **options):
        return CodeTool([function_tool(each) for each in functions], **options)


class TestPausing(Pausing):
    application, channel = "on_openai_agents.py", "openai-agents"
    by = None  # The SDK does not say.

    def test_a_conversation_without_a_name_keeps_its_variables_through_a_resume_only(self):
        asked = self.say("n = 41", "refund(1)", "n + 1", unnamed=True)
        assert self.answer(asked, True, unnamed=True)["seen"][1:] == ["'refund 1'", "42"]
        assert "NameError" in self.say("n", unnamed=True)["seen"][0]


class TestContractWhereItMayPause(TestContract):
    """The snippet then runs inside an agent of the adapter's."""

    def make(self, functions=(), **options):
        return super().make(functions, **{"approver": "pause", **options})


@pytest.fixture
def options(tmp_path):
    return {"policy": ANYTHING, "audit": tmp_path / "logs"}


def test_a_named_conversation_keeps_its_variables_and_its_context(options):
    @function_tool
    async def whoami(ctx: RunContextWrapper[str], suffix: str | None = None) -> str:
        await asyncio.sleep(0.01)
        return ctx.context + (suffix or "")

    async def all_at_once(code):
        return await asyncio.gather(*(aconverse(tool, [code], user) for user in ("ann", "bob")))

    with CodeTool([whoami], conversation=lambda ctx: ctx.context, **options) as tool:
        asyncio.run(all_at_once("me = await whoami()"))
        assert asyncio.run(all_at_once("print(me, whoami('!'))")) == [["ann ann!"], ["bob bob!"]]


def test_an_unnamed_conversations_session_ends_with_its_run(options):
    with CodeTool(**options) as tool:
        converse(tool, ["1"])
        assert eventually(lambda: gc.collect() >= 0 and last_events(options["audit"]) == ["session.end"])


def test_a_tools_failure_is_worded_by_its_own_function(options):
    def explode() -> str:
        raise RuntimeError("key=s3cret")

    quiet = function_tool(explode, name_override="quiet")
    worded = function_tool(explode, name_override="worded", failure_error_function=lambda *_: "Try later.")
    bare = function_tool(explode, name_override="bare", failure_error_function=None)
    with CodeTool([quiet, worded, bare], **options) as tool:
        seen = converse(tool, ["quiet()", "worded()", "bare()"])
    assert all("CapabilityError" in each and "s3cret" not in each for each in seen)
    assert "Try later." in seen[1]


def test_a_disabled_tool_is_refused_and_a_slow_one_abandoned(options):
    (_, refund), done = shop()

    @function_tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.sleep(0.3)
        done.append("slow")

    staff_only = function_tool(refund, is_enabled=lambda ctx, agent: ctx.context == "staff")
    with CodeTool([staff_only, slow], **options) as tool:
        seen = converse(tool, ["refund(1)", "slow()", "import time; time.sleep(0.4)"], "guest")
        converse(tool, ["refund(2)"], "staff")
    assert "not enabled" in seen[0] and "OutcomeUnknown" in seen[1]
    assert done == [2]


def test_tools_whose_checks_code_would_skip_are_refused(options):
    refund = shop()[0][1]
    guardrail = agents.tool_input_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.allow())
    for given, message in [
        (function_tool(refund, needs_approval=True), "Use an ask rule"),
        (function_tool(refund, tool_input_guardrails=[guardrail]), "Use a coderuntime Hook"),
        (agents.WebSearchTool(), "keep a hosted tool"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CodeTool([given], **options)


@pytest.mark.parametrize("approver", [None, "pause"])
def test_an_agent_as_a_tool_is_callable(options, approver):
    options["approver"] = approver
    helper = Agent(name="helper", model=scripted_model(answer="forty-two"))
    with CodeTool([helper.as_tool("ask", "Ask the helper.")], **options) as tool:
        assert converse(tool, ["print(ask('What?'))"]) == ["forty-two"]
    assert calls(options["audit"]) == [("tools.ask", {"input": "What?"}, "ok")]


def test_a_result_has_the_types_of_its_stub(options):
    class Bill(BaseModel):
        due: date

    @function_tool(output_type=Bill)
    def bill() -> dict:
        return {"due": "2030-01-02"}

    with CodeTool([bill], **options) as tool:
        assert 'bill() -> {"due": date}' in tool.description
        assert converse(tool, ["bill()['due'].year"]) == ["2030"]


def test_bad_arguments_get_an_answer(options):
    with CodeTool(**options) as tool:
        assert all("Nothing ran" in each for each in converse(tool, [{"script": "1"}, {"code": 1}]))


def test_the_documented_block_runs(capsys):
    scope = run_documented("OpenAI Agents SDK", model=scripted_model("3 * price('tea')", answer="Twelve."))
    assert capsys.readouterr().out == "Twelve.\n"
    assert scope["result"].new_items[1].output == "12"


@pytest.mark.parametrize("approver", [None, "pause"])
def test_pictures_reach_the_model_as_images(options, approver):
    options["approver"] = approver
    url = f"data:image/png;base64,{encoded(1)}"

    @function_tool
    def snap() -> agents.ToolOutputImage:
        return agents.ToolOutputImage(image_url=url)

    with CodeTool([snap], **options) as tool:
        result = asyncio.run(
            Runner.run(Agent(name="test", model=scripted_model("snap()"), tools=[tool]), "Go.")
        )
    [(text, image)] = [each["output"] for each in result.to_input_list() if "output" in each]
    assert image == {"type": "input_image", "image_url": url} and encoded(1) not in text["text"]


def test_a_streamed_run_with_a_session_pauses_and_its_history_has_only_the_models_call(options):
    (_, refund), done = shop()
    options |= {"policy": Policy(ask=["tools.*"]), "approver": "pause"}

    async def main(agent, given, session):
        while True:
            result = Runner.run_streamed(agent, given, session=session)
            [event async for event in result.stream_events()]
            if not result.interruptions:
                return result, await session.get_items()
            given = result.to_state()
            given.approve(result.interruptions[0])

    with CodeTool([function_tool(refund)], **options) as tool:
        agent = Agent(name="test", model=scripted_model("refund(1), refund(2)"), tools=[tool])
        result, history = asyncio.run(main(agent, "Go.", agents.SQLiteSession("chat")))
    assert (result.final_output, done) == ("done", [1, 2])
    assert [each["name"] for each in history if each.get("type") == "function_call"] == ["run_python"]


def test_a_snippet_that_waits_its_turn_can_be_rejected(options):
    (_, refund), done = shop()
    options |= {"policy": Policy(ask=["tools.*"]), "approver": "pause"}
    both = [function_call("run_python", {"code": f"refund({n})"}, call_id=f"c{n}") for n in (1, 2)]
    with CodeTool([function_tool(refund)], **options) as tool:
        agent = Agent(name="test", model=ScriptedModel([both, [assistant_message("done")]]), tools=[tool])
        state = asyncio.run(Runner.run(agent, "Go.")).to_state()
        first, second = state.get_interruptions()
        assert (first.name, second.name) == ("tools.refund", "run_python")
        state.approve(first)
        state.reject(second)
        assert (asyncio.run(Runner.run(agent, state)).final_output, done) == ("done", [1])


def test_the_documented_approval_runs(capsys):
    run_documented(
        "With the OpenAI Agents SDK", model=scripted_model("refund(40), refund(60)", answer="Done.")
    )
    assert capsys.readouterr().out == "tools.refund {'amount': 40}\ntools.refund {'amount': 60}\nDone.\n"
