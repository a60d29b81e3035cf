import asyncio
import datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from adapters.contract import ANYTHING, Contract, calls, run_documented, shop
from adapters.pausing import Pausing
from drawn import png, showing

from coderuntime import ConfigError, Policy

pytest.importorskip("pydantic_ai", reason="needs the extra pydantic-ai")

from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolApproved,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, Capability, HandleDeferredToolCalls, ToolSearch
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from coderuntime.adapters._pydantic_ai_calls import ModelCall
from coderuntime.adapters.pydantic_ai import CodeMode

pytestmark = pytest.mark.usefixtures("offline")


def scripted_model(*snippets, offered=None):
    """Sends the snippets, then answers with the last thing that it was shown."""
    left = list(snippets)

    def reply(messages, info):
        if offered is not None:
            offered[:] = info.function_tools
        if left:
            return ModelResponse([ToolCallPart("run_python", {"code": left.pop(0)})])
        return ModelResponse([TextPart(shown(messages)[-1])])

    return FunctionModel(reply)


def shown(messages):
    return [part.content for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]


def run(agent, *snippets, **options):
    return asyncio.run(agent.run("Go.", model=scripted_model(*snippets), **options))


class TestContract(Contract):
    def picture(self, data):
        return BinaryContent(data, media_type="image/png")

    def adapter(self, functions, **options):
        self.tools = functions
        return CodeMode(**options)

    def converse(self, mode, snippets):
        return shown(run(Agent(tools=self.tools, capabilities=[mode]), *snippets).all_messages())


class TestPausing(Pausing):
    application, channel = "on_pydantic_ai.py", "pydantic-ai"


@pytest.fixture
def mode(tmp_path):
    with CodeMode(policy=ANYTHING, audit=tmp_path / "logs") as made:
        yield made


def test_the_model_gets_one_tool_that_lists_what_is_allowed(tmp_path):
    offered = []
    with CodeMode(policy=Policy(allow=["tools.price"]), audit=tmp_path) as mode:
        agent = Agent(scripted_model("1", offered=offered), tools=shop()[0], capabilities=[mode])
        asyncio.run(agent.run("Go."))
    (tool,) = offered
    assert "price(item: str, count: int = 1)" in tool.description and "refund" not in tool.description


def test_wrap_takes_only_the_toolsets_given(mode):
    (price, refund), _ = shop()
    offered = []
    model = scripted_model("shop_price('tea')", offered=offered)
    agent = Agent(model, tools=[refund], toolsets=[mode.wrap(FunctionToolset([price]).prefixed("shop"))])
    assert asyncio.run(agent.run("Go.")).output == "4"
    assert sorted(each.name for each in offered) == ["refund", "run_python"]


def test_concurrent_runs_each_see_their_own_run_context(mode):
    agent = Agent(deps_type=str, capabilities=[mode])

    @agent.tool
    async def whoami(ctx: RunContext[str]) -> str:
        await asyncio.sleep(0.01)
        return f"{ctx.deps} {ctx.tool_name}"

    async def all_at_once():
        steps = ("me = await whoami()", "print(me)")
        return await asyncio.gather(*(agent.run("Go.", deps=n, model=scripted_model(*steps)) for n in "abc"))

    assert [each.output for each in asyncio.run(all_at_once())] == ["a whoami", "b whoami", "c whoami"]


def test_variables_follow_the_history_but_never_another_user(mode):
    agent = Agent(capabilities=[mode])
    history = run(agent, "n = 41", user_id="ann").all_messages()
    assert run(agent, "n + 1", message_history=history, user_id="ann").output == "42"
    assert "NameError" in run(agent, "n", message_history=history, user_id="bob").output


def test_arguments_become_the_tools_own_types_and_results_plain(mode):
    class Visit(BaseModel):
        day: datetime.date
        guests: int = 1

    def book(visit: Visit, stay: datetime.timedelta):
        return {"visit": visit, "stay": stay * 2}

    code = "import datetime\nprint(book({'day': datetime.date(2030, 1, 2)}, 'P1D'))"
    seen = run(Agent(tools=[book], capabilities=[mode]), code).output
    assert (
        seen
        == "{'visit': {'day': datetime.date(2030, 1, 2), 'guests': 1}, 'stay': datetime.timedelta(days=2)}"
    )


def test_a_result_has_the_types_of_its_stub_and_can_be_passed_on(mode):
    class Bill(BaseModel):
        total: Decimal
        due: datetime.datetime
        codes: set[int]

    def bill() -> ToolReturn[Bill] | None:
        return ToolReturn(Bill(total="4.50", due="2030-01-02T03:04", codes=[1]))

    def pay(bill: Bill) -> tuple[bytes, ...]:
        return (f"{bill.total} {bill.due}".encode(),)

    offered, toolset = [], FunctionToolset([bill, pay]).prefixed("a")
    code = "it = a_bill()\n[type(each).__name__ for each in it.values()], a_pay(**it)"
    agent = Agent(scripted_model(code, offered=offered), toolsets=[toolset], capabilities=[mode])
    assert agent.run_sync("Go.").output == "(['Decimal', 'datetime', 'set'], (b'4.5 2030-01-02 03:04:00',))"
    assert '-> {"total": Decimal, "due": datetime, "codes": set[int]} | None' in offered[0].description
    assert "-> tuple[bytes, ...]" in offered[0].description


def test_a_tool_whose_loading_is_deferred_is_not_listed_but_is_found_and_called(mode):
    (price, refund), done = shop()
    offered, tools = [], [price, Tool(refund, defer_loading=True)]
    model = scripted_model("help(caps, 'money back')", "refund(1)", offered=offered)
    result = Agent(model, tools=tools, capabilities=[ToolSearch(), mode]).run_sync("Go.")
    assert "refund" not in offered[0].description and "help(caps" in offered[0].description
    assert "caps.tools.refund(amount: int)" in shown(result.all_messages())[0] and done == [1]


def test_the_tools_of_a_deferred_capability_can_be_called_once_it_is_loaded(mode):
    (_, refund), done = shop()
    snippet = ToolCallPart("run_python", {"code": "caps.tools.refund(1)"})
    replies = [snippet, ToolCallPart("load_capability", {"id": "money"}), snippet, TextPart("done")]
    money = Capability(id="money", description="Refunds.", tools=[refund], defer_loading=True)
    model = FunctionModel(lambda *_: ModelResponse([replies.pop(0)]))
    seen = shown(Agent(model, capabilities=[money, mode]).run_sync("Go.").all_messages())
    assert "InvalidCall" in seen[0] and (seen[-1], done) == ("'refunded 1'", [1])


def test_errors_in_a_row_do_not_end_the_run_and_only_meant_text_is_shown(mode):
    def picky(word: str):
        raise ModelRetry("Say please.") if word == "now" else RuntimeError("key=s3cret")

    steps = ["picky('now')"] * 5 + ["picky('other')"]
    seen = shown(run(Agent(tools=[picky], capabilities=[mode]), *steps).all_messages())
    assert all("Say please." in each for each in seen[:5])
    assert "RuntimeError" in seen[5] and "s3cret" not in seen[5]


def test_the_frameworks_own_approval_validators_and_hooks_still_apply(mode, tmp_path):
    (price, refund), done = shop()
    hooked = []

    class Watch(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            hooked.append(call.tool_name)
            return args

    def no_jam(ctx, item, count=1):
        if item == "jam":
            raise ModelRetry("No jam.")

    tools = [Tool(refund, requires_approval=True), Tool(price, args_validator=no_jam)]
    result = run(
        Agent(tools=tools, capabilities=[mode, Watch()]), "refund(1)", "price('jam')", "price('tea')"
    )
    seen = shown(result.all_messages())
    assert "needs an approval" in seen[0] and "No jam." in seen[1] and seen[2] == "4"
    assert done == []
    assert hooked.count("price") == 1
    assert [status for _, _, status in calls(tmp_path / "logs")] == ["denied", "error", "ok"]


def test_a_tool_that_is_withdrawn_cannot_be_called_and_variables_stay(mode):
    (price, refund), done = shop()

    async def first_step_only(ctx, definition):
        return definition if ctx.run_step == 1 else None

    agent = Agent(tools=[price, Tool(refund, prepare=first_step_only)], capabilities=[mode])
    seen = shown(run(agent, "n = 2\nrefund(1)", "refund(2)", "price('tea', n)").all_messages())
    assert "InvalidCall" in seen[1] and seen[2] == "8"
    assert done == [1]


def test_the_content_of_a_tool_return_reaches_the_model(mode):
    def look():
        return ToolReturn(7, content="a picture would go here")

    result = run(Agent(tools=[look], capabilities=[mode]), "look() + 1")
    assert result.output == "8"
    assert "a picture would go here" in str(result.all_messages())


def test_cancelling_the_agent_stops_the_snippet(mode):
    (_, refund), done = shop()

    async def main():
        began = asyncio.Event()

        async def begin():
            began.set()

        model = scripted_model("import time\nbegin()\ntime.sleep(0.5)\nrefund(1)")
        task = asyncio.create_task(Agent(model, tools=[begin, refund], capabilities=[mode]).run("Go."))
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0.7)

    asyncio.run(main())
    assert done == []


def test_the_documented_block_runs(capsys):
    run_documented("pydantic-ai", model=scripted_model("3 * price('tea')"))
    assert capsys.readouterr().out == "12\n"


def test_pictures_reach_the_model_as_images(mode):
    def snap() -> list[BinaryContent]:
        return [BinaryContent(png(1), media_type="image/png")]

    result = run(
        Agent(tools=[snap], capabilities=[mode]), f"kind = snap()[0]['media_type']\n{showing(2)}\nkind"
    )
    text, images = (part.content for part in result.all_messages()[2].parts)
    assert text == "[Showed 2 images.]\n'image/png'"
    assert [(each.media_type, each.data) for each in images] == [("image/png", png(n)) for n in (1, 2)]


class TestApprovals:
    @pytest.fixture(autouse=True)
    def _agent(self, tmp_path):
        self.tools, self.done = shop()
        with CodeMode(policy=Policy(ask=["tools.refund"]), audit=tmp_path, approver="pause") as self.mode:
            self.agent = self.agent_with(tools=self.tools, capabilities=[self.mode])
            yield

    def agent_with(self, **options):
        return Agent(name="shop", output_type=[str, DeferredToolRequests], **options)

    def resume(self, messages, results):
        options = {"message_history": messages, "deferred_tool_results": results}
        return asyncio.run(self.agent.run(model=scripted_model(), **options))

    def test_results_that_name_their_requests_are_safe_with_newer_messages_too(self):
        first = run(self.agent, "refund(1), refund(2)")
        yes = first.output.build_results(approve_all=True, metadata=first.output.metadata)
        second = self.resume(first.all_messages(), yes)
        assert self.resume(second.all_messages(), yes).output.metadata == second.output.metadata
        assert self.done == [1]

    @pytest.mark.parametrize("snippets", [["refund(1), refund(2)"], ["refund(1)", "refund(2)"]])
    def test_an_old_bare_approval_does_not_count_for_a_newer_request(self, snippets):
        sent = [ToolCallPart("run_python", {"code": each}) for each in snippets]
        first = self.agent.run_sync("Go.", model=FunctionModel(lambda *_: ModelResponse(sent)))
        second = self.resume(first.all_messages(), first.output.build_results(approve_all=True))
        old = DeferredToolResults(approvals={sent[-1].tool_call_id: True})
        with pytest.raises(ConfigError, match="Send the question back"):
            self.resume(second.all_messages(), old)
        assert self.done == [1]
        yes = second.output.build_results(approve_all=True, metadata=second.output.metadata)
        self.resume(second.all_messages(), yes)
        assert self.done == [1, 2]

    def test_a_version_without_the_private_name_approves_nothing(self):
        first = run(self.agent, "refund(1)")
        context = SimpleNamespace(tool_call_approved=True)
        with pytest.raises(ConfigError, match="pydantic-ai lacks _answered_by"):
            ModelCall(first.all_messages(), first.output.approvals[0].tool_call_id).answers(context)

    def test_messages_in_memory_can_be_resumed_twice(self):
        first = run(self.agent, "refund(1), refund(2)")
        for _ in range(2):
            self.resume(first.all_messages(), first.output.build_results(approve_all=True))
        assert self.done == [1]

    def test_messages_that_a_client_has_rebuilt_need_the_metadata(self):
        first = run(self.agent, "refund(1)")
        prompt, response = first.all_messages()
        rebuilt = [prompt, ModelResponse(response.parts, conversation_id=response.conversation_id)]
        again = self.resume(rebuilt, first.output.build_results(approve_all=True))
        assert isinstance(again.output, DeferredToolRequests) and self.done == []
        for _ in range(2):
            rebuilt[1] = ModelResponse(response.parts, conversation_id=response.conversation_id)
            yes = first.output.build_results(approve_all=True, metadata=first.output.metadata)
            assert (self.resume(rebuilt, yes).output, self.done) == ("'refunded 1'", [1])

    def test_a_snippet_that_has_begun_cannot_be_edited(self):
        first = run(self.agent, "refund(1)")
        edited = {first.output.approvals[0].tool_call_id: ToolApproved(override_args={"code": "refund(9)"})}
        with pytest.raises(ConfigError, match="override_args"):
            self.resume(first.all_messages(), DeferredToolResults(approvals=edited))
        assert self.done == []

    def test_a_denied_snippet_cannot_ask_again(self):
        self.agent = self.agent_with(toolsets=[self.mode.wrap(FunctionToolset(self.tools))])
        first = run(self.agent, "try:\n    refund(1)\nexcept PermissionError:\n    refund(2)")
        no = first.output.build_results(approvals={first.output.approvals[0].tool_call_id: False})
        assert "cancelled" in self.resume(first.all_messages(), no).output
        assert (self.done, self.mode.runtime.pending()) == ([], [])

    def test_a_handler_can_answer_within_the_run(self):
        handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
        agent = self.agent_with(tools=self.tools, capabilities=[self.mode, handler])
        assert (run(agent, "refund(1)").output, self.done) == ("'refunded 1'", [1])


def test_the_documented_approval_runs(capsys):
    run_documented("With pydantic-ai", model=scripted_model("len([refund(40), refund(60)])"))
    assert capsys.readouterr().out == "tools.refund {'amount': 40}\ntools.refund {'amount': 60}\n2\n"
