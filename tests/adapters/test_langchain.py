import asyncio
import gc
import importlib.util
import itertools
from base64 import b64encode
from typing import Annotated

import pytest
from adapters.contract import ANYTHING, Contract, calls, last_events, run_documented, shop
from adapters.pausing import Pausing
from drawn import encoded, showing
from sessions import eventually

pytest.importorskip("langchain", reason="needs the extra langchain")

from langchain.agents import create_agent
from langchain.tools import InjectedState, ToolException, ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from coderuntime.adapters.langchain import CodeTool

pytestmark = pytest.mark.usefixtures("offline")
numbers = itertools.count()


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted_model(*snippets, answer="done"):
    made = [{"name": "run_python", "args": {"code": each}, "id": f"c{next(numbers)}"} for each in snippets]
    return ScriptedModel(messages=iter([*(AIMessage("", tool_calls=[each]) for each in made), answer]))


def replies(code_tool, snippets, *, awaited=False, checkpointer=None, **options):
    agent = create_agent(scripted_model(*snippets), [code_tool], checkpointer=checkpointer)
    task = {"messages": [{"role": "user", "content": "Go.", "id": "the same for all"}]}
    state = asyncio.run(agent.ainvoke(task, **options)) if awaited else agent.invoke(task, **options)
    return [each for each in state["messages"] if isinstance(each, ToolMessage)][-len(snippets) :]


def converse(code_tool, snippets, **options):
    return [each.content for each in replies(code_tool, snippets, **options)]


class TestContract(Contract):
    def picture(self, data):
        return {"type": "image", "base64": b64encode(data).decode(), "mime_type": "image/png"}

    converse = staticmethod(converse)

    def adapter(self, functions, **options):
        return CodeTool([tool(each) for each in functions], **options)


class TestContractUnderAsyncio(TestContract):
    def converse(self, code_tool, snippets):
        return converse(code_tool, snippets, awaited=True)


class TestPausing(Pausing):
    application, channel = "on_langgraph.py", "langgraph"
    pytestmark = pytest.mark.skipif(
        not importlib.util.find_spec("langgraph.checkpoint.sqlite"),
        reason="needs langgraph-checkpoint-sqlite",
    )


@pytest.fixture
def options(tmp_path):
    return {"policy": ANYTHING, "audit": tmp_path / "logs"}


def test_a_thread_keeps_its_variables_from_other_threads_and_users(options):
    def say(code, **names):
        return converse(code_tool, [code], checkpointer=saver, config={"configurable": names})[0]

    saver = InMemorySaver()
    with CodeTool(**options) as code_tool:
        say("n = 41", thread_id="1")
        assert say("n + 1", thread_id="1") == "42"
        assert "NameError" in say("n", thread_id="2")
        assert "NameError" in say("n", thread_id="1", user_id="bob")


def test_one_agent_invoked_twice_without_a_thread_shares_nothing(options):
    scripts = [scripted_model("secret = 1").messages, scripted_model("secret").messages]
    with CodeTool(**options) as code_tool:
        agent = create_agent(ScriptedModel(messages=itertools.chain(*scripts)), [code_tool])
        agent.invoke({"messages": ["Go."]})
        assert "NameError" in agent.invoke({"messages": ["Go."]})["messages"][-2].content
        ended = ["session.end"] * 2
        assert eventually(lambda: gc.collect() >= 0 and last_events(options["audit"]) == ended)


def test_the_model_is_offered_only_code_and_errors_are_marked(options):
    with CodeTool(shop()[0], **options) as code_tool:
        assert list(code_tool.tool_call_schema.model_json_schema()["properties"]) == ["code"]
        assert "price(item: str, count: int = 1)" in code_tool.description
        assert [each.status for each in replies(code_tool, ["1", "1 / 0"])] == ["success", "error"]
        assert code_tool.invoke({"code": "n = price('tea')\nn"}) == "4"
        assert "NameError" in code_tool.invoke("n")
        assert "Nothing ran" in code_tool.invoke({"script": "1"})


@pytest.mark.parametrize("awaited", [False, True])
def test_tools_get_their_injected_arguments_and_a_snippet_cannot_forge_them(options, awaited):
    @tool
    async def whoami(runtime: ToolRuntime[str, dict], state: Annotated[dict, InjectedState]) -> list:
        """Who is asking, and what."""
        return [runtime.context, state["messages"][0].content]

    with CodeTool([whoami], **options) as code_tool:
        steps = ["await whoami()", "whoami(state={'messages': []})"]
        seen = converse(code_tool, steps, context="ann", awaited=awaited)
    assert seen[0] == "['ann', 'Go.']"
    assert "InvalidCall" in seen[1]


def test_only_text_meant_for_the_model_reaches_it(options):
    @tool
    def picky(word: str):
        """Fails."""
        raise ToolException("Say please.") if word == "now" else RuntimeError("key=s3cret")

    with CodeTool([picky], **options) as code_tool:
        seen = converse(code_tool, ["picky('now')", "picky('other')"])
    assert "Say please." in seen[0]
    assert "RuntimeError" in seen[1] and "s3cret" not in seen[1]


def test_tools_that_steer_the_graph_fail_and_say_so(options):
    done = []

    @tool
    def confirm():
        """Asks a person first."""
        done.append(interrupt("Sure?"))

    @tool
    def jump():
        """Updates the state."""
        return Command(update={"messages": []})

    with CodeTool([confirm, jump], **options) as code_tool:
        seen = converse(code_tool, ["confirm()", "jump()"])
    assert "interrupts the graph" in seen[0] and "was not applied" in seen[1]
    assert done == []
    assert [status for _, _, status in calls(options["audit"])] == ["denied", "error"]


def test_the_documented_block_runs(capsys):
    scope = run_documented("LangChain", model=scripted_model("3 * price('tea')", answer="Twelve."))
    assert capsys.readouterr().out == "Twelve.\n"
    assert scope["state"]["messages"][-2].content == "12"


def test_pictures_reach_the_model_as_content_blocks(options):
    block = {"type": "image", "base64": encoded(1), "mime_type": "image/png"}

    @tool
    def snap() -> list:
        """Take a photo."""
        return [block]

    with CodeTool([snap], **options) as code_tool:
        shown, failed = replies(code_tool, ["snap()", f"{showing(1)}\n1 / 0"])
    assert shown.content[1:] == [block] and encoded(1) not in shown.content[0]["text"]
    assert failed.status == "error" and "images can't reach you" in failed.content
    with CodeTool(images=False, **options) as code_tool:
        assert "images can't reach you" in converse(code_tool, [showing(1)])[0]
