import inspect
import io
import json
import subprocess
import sys
import threading
import time

import pytest
from adapters.contract import ANYTHING, ROOT, Contract, calls, last_events, run_documented, shop
from drawn import png, showing
from sessions import eventually, records

from coderuntime import ConfigError, Limits, Policy

smolagents = pytest.importorskip("smolagents", reason="needs the extra smolagents")

from PIL import Image  # noqa: E402
from smolagents import AgentImage, AgentText, CodeAgent, FinalAnswerTool, tool  # noqa: E402

from coderuntime.adapters.smolagents import Executor  # noqa: E402

pytestmark = pytest.mark.usefixtures("offline")


class ScriptedModel(smolagents.Model):
    def __init__(self, *snippets):
        super().__init__()
        self.snippets, self.shown = list(snippets), []

    def generate(self, messages, **options):
        last = messages[-1].content
        self.shown.append(last if isinstance(last, str) else "".join(part.get("text", "") for part in last))
        return smolagents.ChatMessage(role="assistant", content=f"<code>{self.snippets.pop(0)}</code>")


def as_tool(function):
    """`tool` refuses async functions and odd names, which a class may have."""
    if inspect.signature(function).parameters:
        return tool(function)
    about = {"name": "placeholder", "description": function.__doc__, "inputs": {}, "output_type": "any"}
    made = type("Made", (smolagents.Tool,), {**about, "forward": lambda self: function()})()
    made.name = function.__name__
    return made


class TestContract(Contract):
    awkward_results = Contract.awkward_results | {  # These stay in the host, and can be passed on.
        "snap": "<PngImageFile #1: pass it to a tool",
        "stuck": "[1, <lock #2: pass it to a tool",
    }

    def picture(self, data):
        return Image.open(io.BytesIO(data))

    def adapter(self, functions, **options):
        self.tools = [as_tool(each) for each in functions]
        self.served = False
        return Executor(**options)

    def converse(self, executor, snippets):
        if self.served:
            executor.cleanup()
        self.served, model = True, ScriptedModel(*snippets, "final_answer('done')")
        assert CodeAgent(self.tools, model, executor=executor, verbosity_level=-1).run("Go.") == "done"
        return model.shown[1:]


@pytest.fixture
def make_agent(tmp_path):
    made = []

    def make(*snippets, tools=(), agent=None, **options):
        made.append(Executor(**{"policy": ANYTHING, "audit": tmp_path / "logs", **options}))
        model = ScriptedModel(*snippets)
        return CodeAgent(list(tools), model, executor=made[-1], verbosity_level=-1, **agent or {})

    yield make
    for executor in made:
        executor.cleanup()


def test_final_answer_stops_the_snippet_and_needs_no_rule(make_agent):
    functions, done = shop()
    code = "try:\n    final_answer(answer={'n': (1, 2)})\nexcept Exception:\n    refund(1)\nrefund(2)"
    agent = make_agent(code, tools=map(tool, functions), policy=Policy(allow=["tools.refund"]))
    assert agent.run("Go.") == {"n": (1, 2)}
    assert done == []


@pytest.mark.parametrize("handler", ["except:", "except BaseException as error:", "except :  # except: é"])
def test_no_handler_swallows_the_final_answer(make_agent, handler):
    functions, done = shop()
    code = (
        f"try:\n    1 / 0\n{handler}\n    n = 'except:'\ntry:\n    final_answer(n)\n{handler}\n    refund(1)"
    )
    assert make_agent(code, tools=map(tool, functions)).run("Go.") == "except:"
    assert done == []


def test_a_variable_cannot_erase_a_tool(make_agent):
    last = "def f(price):\n    return price\nfinal_answer(f(price('tea')))"
    agent = make_agent("price = price('jam')", "final_answer = 5", last, tools=map(tool, shop()[0]))
    assert agent.run("Go.") == 4
    assert "price would erase" in agent.model.shown[1] and "final_answer would erase" in agent.model.shown[2]


def test_variables_may_have_the_names_of_math_functions(make_agent):
    agent = make_agent("exp = 3\nfinal_answer(log)", "final_answer([log, exp, n, sqrt(4)])")
    assert agent.run("Go.", additional_args={"log": "text"}) == "text"
    assert agent.run("Again.", additional_args={"n": 1}) == ["text", 3, 1, 2]
    with pytest.raises(ConfigError, match="Rename"):
        agent.run("Again.", additional_args={"caps": 1})


def test_an_answer_that_cannot_cross_is_refused_and_not_taken_for_none(make_agent):
    agent = make_agent("final_answer(object())", "final_answer(None)")
    assert agent.run("Go.") is None
    assert "final_answer takes plain data" in agent.model.shown[1]


def test_a_final_answer_with_code_of_its_own_passes_the_gate(make_agent, tmp_path):
    class Shouting(FinalAnswerTool):
        def forward(self, answer):
            return answer.upper()

    assert make_agent("final_answer('yes')", tools=[Shouting()]).run("Go.") == "YES"
    assert calls(tmp_path / "logs") == [("tools.final_answer", {"answer": "yes"}, "ok")]


def test_logs_and_last_values_are_shown_as_by_the_local_executor(make_agent):
    snippets = ["print('a', 1)\n[sqrt(16), 2]", "print('b')\nrange(3)", "final_answer(1)"]
    ours, theirs = make_agent(*snippets), CodeAgent([], ScriptedModel(*snippets), verbosity_level=-1)
    assert ours.run("Go.") == theirs.run("Go.")
    assert ours.model.shown == theirs.model.shown


def test_what_was_printed_before_an_error_is_kept(make_agent):
    agent = make_agent("print('so far')\n1 / 0", "final_answer(1)")
    agent.run("Go.")
    step = agent.memory.steps[1]
    assert step.observations == "Execution logs:\nso far\n"
    assert "ZeroDivisionError" in str(step.error) and "1 / 0" in str(step.error)


def test_a_tools_exception_keeps_its_type_and_text(make_agent):
    code = "try:\n    price('gold')\nexcept KeyError as error:\n    final_answer(error.args[0])"
    assert make_agent(code, tools=map(tool, shop()[0])).run("Go.") == "gold"


def test_variables_arrive_once_and_again_after_a_lost_worker(make_agent):
    steps = ["def (", "n += 1", "print(n)", "sum(range(10**12))", "final_answer(n)", "final_answer(n + m)"]
    agent = make_agent(*steps, limits=Limits(cpu_seconds=0.2))
    assert agent.run("Go.", additional_args={"n": 5, "image.png": 0}) == 5
    assert "logs:\n6\n" in agent.model.shown[3]
    assert agent.run("More.", additional_args={"m": 2}, reset=False) == 7


def test_text_crosses_and_images_travel_by_name(make_agent):
    picture = Image.new("RGB", (3, 2))

    @tool
    def caption() -> str:
        """A caption."""
        return AgentText("a cat")

    @tool
    def enlarge(image: object, times: float = 2) -> object:
        """Enlarge an image.

        Args:
            image: The image.
            times: By how much.
        """
        return AgentImage(image.resize((image.width * times, image.height * times)))

    steps = ["assert type(caption()) is str and caption() == 'a cat'", "final_answer(enlarge(photo, 3))"]
    agent = make_agent(*steps, tools=[caption, enlarge])
    assert agent.run("Go.", additional_args={"photo": picture}).to_raw().size == (9, 6)
    assert agent.memory.steps[1].error is None


def test_a_handle_can_be_pickled_and_is_the_object_again_as_a_last_value(make_agent):
    lock = threading.Lock()
    steps = ["import pickle\nmine = pickle.loads(pickle.dumps([lock]))", "mine[0]", "final_answer(mine)"]
    agent = make_agent(*steps)
    assert agent.run("Go.", additional_args={"lock": lock}) == [lock]
    assert repr(lock) in agent.model.shown[2]


def test_arguments_keep_their_python_types(make_agent):
    @tool
    def kinds(values: list) -> list:
        """Name the types.

        Args:
            values: Anything.
        """
        return [type(each).__name__ for each in values]

    code = "import datetime\nfinal_answer(kinds([b'x', (1,), {1: 2}, datetime.date.today()]))"
    assert make_agent(code, tools=[kinds]).run("Go.") == ["bytes", "tuple", "dict", "date"]


def test_a_nullable_argument_keeps_its_position(make_agent):
    @tool
    def label(prefix: str | None, number: int) -> str:
        """Make a label.

        Args:
            prefix: What goes first.
            number: What follows.
        """
        return f"{prefix}{number}"

    assert make_agent("final_answer(label('a', 1) + label(None, 2))", tools=[label]).run("Go.") == "a1None2"


def test_an_array_needs_its_package_in_the_sandbox(make_agent):
    numpy = pytest.importorskip("numpy", reason="needs numpy")
    given = {"row": numpy.arange(3)}
    with pytest.raises(ConfigError, match=r'row, add imports=\["numpy"\]'):
        make_agent().run("Go.", additional_args=given)
    doubled = make_agent("final_answer(row * 2)", imports=["numpy"]).run("Go.", additional_args=given)
    assert doubled.tolist() == [0, 2, 4]


def test_a_managed_agent_is_a_tool(make_agent, tmp_path):
    helper = make_agent("final_answer(n * 2)", agent={"name": "helper", "description": "Doubles."})
    boss = make_agent(
        "final_answer(helper(task='Double n.', additional_args={'n': 21}))",
        agent={"managed_agents": [helper]},
        policy=Policy(allow=["tools.helper"]),
    )
    assert "42" in boss.run("Go.")
    assert calls(tmp_path / "logs") == [
        ("tools.helper", {"task": "Double n.", "additional_args": {"n": 21}}, "ok")
    ]


def test_a_managed_agent_stops_when_its_managers_step_times_out(make_agent):
    functions, done = shop()
    steps = ["import time\ntime.sleep(1.5)\nrefund(1)", "refund(2)", "final_answer(0)"]
    helper = make_agent(*steps, tools=map(tool, functions), agent={"name": "helper", "description": "Slow."})
    boss = make_agent(
        "helper('Go.')", "final_answer(0)", agent={"managed_agents": [helper]}, limits=Limits(wall_seconds=1)
    )
    boss.run("Go.")
    time.sleep(1)
    assert helper.model.snippets == steps[1:]
    assert done == []


def test_new_tools_keep_the_variables_and_what_rules_have_counted(make_agent, tmp_path):
    (price, refund), done = shop()
    once = Policy(
        allow=["tools.price"], rules=[{"decision": "allow", "calls": ["tools.refund"], "max_calls": 1}]
    )
    steps = ["n = 2\nfinal_answer(refund(1))", "refund(5)", "final_answer(price('tea', n))"]
    agent = make_agent(*steps, tools=[tool(refund)], policy=once)
    agent.run("Go.")
    agent.tools["price"] = tool(price)
    assert agent.run("More.", reset=False) == 8
    assert done == [1]
    (log,) = (tmp_path / "logs").glob("*.jsonl")
    assert [each["capability"] for each in records(log, "session.reload")] == ["tools"]


def test_a_second_agent_cannot_use_the_first_ones_executor(make_agent):
    first = make_agent("final_answer(1)")
    first.run("Go.")
    second = CodeAgent([], ScriptedModel(), executor=first.python_executor, verbosity_level=-1)
    with pytest.raises(ConfigError, match="Give each agent its own"):
        second.run("Go.")


def test_tool_options_give_resources_and_hide_secrets(make_agent, tmp_path):
    @tool
    def login(site: str, password: str) -> bool:
        """Log in.

        Args:
            site: Where.
            password: With what.
        """
        return True

    agent = make_agent(
        "login('bank', 'correct-horse-1')",
        "final_answer(login('wiki', 'correct-horse-2'))",
        tools=[login],
        policy=Policy(allow=["tools.login:wiki"]),
        tool_options={"login": {"resource": "site", "sensitive": "password"}},
    )
    assert agent.run("Go.") is True
    agent.cleanup()
    assert [status for _, _, status in calls(tmp_path / "logs")] == ["denied", "ok"]
    assert "correct-horse" not in next((tmp_path / "logs").glob("*.jsonl")).read_text()
    with pytest.raises(ConfigError, match="'logon', which is not among the tools"):
        make_agent(tools=[login], tool_options={"logon": {"sensitive": True}}).run("Go.")


def test_leaving_the_agents_with_block_ends_everything(make_agent, tmp_path):
    def janitors():
        return sum(each.name == "coderuntime-janitor" for each in threading.enumerate())

    before = janitors()
    with make_agent("final_answer(1)") as agent:
        agent.run("Go.")
    assert last_events(tmp_path / "logs") == ["session.end"]
    assert eventually(lambda: janitors() <= before)


def test_the_documented_block_runs(capsys):
    run_documented("smolagents", model=ScriptedModel("final_answer(3 * price('tea'))"))
    assert capsys.readouterr().out.endswith("12\n")


def test_the_benchmark_tells_right_from_failed_and_wrong(tmp_path):
    cases = [("6 * 7", "42"), ("1 / 0", "0"), ("1", "2")]
    lines = [json.dumps({"id": code, "cells": [code], "expect": expect}) for code, expect in cases]
    (tmp_path / "few.jsonl").write_text("\n".join(lines))
    command = [sys.executable, ROOT / "benchmarks/smolagents_cases.py", tmp_path, "--rounds", "1"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert table.count("| 1 of 3 | 1 | 1 | 1 |") == 3


def test_pictures_reach_the_agents_memory_and_its_answer(make_agent):
    drawing = "from PIL import Image\nfinal_answer({'chart': Image.new('L', (3000, 2), 9)})"
    agent = make_agent(f"{showing(1, 2)}\n1 / 0", "1", drawing, imports=["PIL"])
    chart = agent.run("Go.")["chart"]
    assert (chart.size, chart.getpixel((0, 0))) == ((3000, 2), 9)
    failed, plain = agent.memory.steps[1:3]
    assert [each.getpixel((0, 0)) for each in failed.observations_images] == [1, 2]
    assert not plain.observations_images


def test_a_broken_or_huge_picture_is_not_decoded(make_agent):
    Image.new("1", (6000, 6000)).save(huge := io.BytesIO(), "PNG")
    foreign = "final_answer({'mime': 'image/png', 'data': b'P1 1 1 1'})"
    steps = [f"display({png()[:20]!r})", f"display({huge.getvalue()!r})", foreign, "final_answer(1)"]
    agent = make_agent(*steps)
    assert agent.run("Go.") == 1
    broken, large, refused = agent.memory.steps[1:4]
    assert "not a sound" in broken.observations and "25,000,000 pixels" in large.observations
    assert "not a sound" in str(refused.error)
    assert not (broken.observations_images or large.observations_images)


def test_a_model_that_reads_only_text_gets_no_picture(make_agent):
    agent = make_agent(showing(1), "final_answer(1)")
    agent.model.flatten_messages_as_text = True
    agent.run("Go.")
    assert "can't reach you" in agent.model.shown[1] and not agent.memory.steps[1].observations_images
