import asyncio
import copy
import logging
import sys

import pytest
from adapters.contract import ANYTHING, Contract, calls, last_events, run_documented
from drawn import showing

from coderuntime import Output, Policy

dspy = pytest.importorskip("dspy", reason="needs the extra dspy")

from dspy.primitives.code_interpreter import CodeInterpreter, CodeInterpreterError  # noqa: E402
from dspy.utils.dummies import DummyLM  # noqa: E402

from coderuntime.adapters.dspy import InterpreterFactory  # noqa: E402

pytestmark = pytest.mark.usefixtures("offline")


def scripted_model(*snippets):
    return DummyLM([{"plan": "Next.", "code": code} for code in snippets])


def outputs(prediction):
    return [step["output"] for step in prediction.trajectory]


class TestContract(Contract):
    if sys.version_info < (3, 12):  # `dspy.Tool` takes a generator for a coroutine, as asyncio does there.
        awkward_results = Contract.awkward_results | {"rows": "ValueError"}

    def picture(self, data):
        return Output("image/png", data)

    def adapter(self, functions, **options):
        self.tools = functions
        for each in functions:  # DSPy refuses a name that is no Python name.
            each.__name__ = each.__name__.replace("-", "_")
        return InterpreterFactory(**options)

    def converse(self, factory, snippets):
        rlm = dspy.RLM("task -> answer", tools=self.tools, interpreter_factory=factory)
        with dspy.context(lm=scripted_model(*snippets, "SUBMIT('done')")):
            prediction = rlm(task="Go.")
        assert prediction.answer == "done"
        return outputs(prediction)[:-1]


@pytest.fixture
def factory(tmp_path):
    with InterpreterFactory(policy=ANYTHING, audit=tmp_path / "logs") as made:
        yield made


def test_submit_fills_typed_fields_and_explains_mistakes(factory, tmp_path):
    steps = ["SUBMIT(1)", "SUBMIT(1, 2, total=3)", "SUBMIT(object(), [])", "SUBMIT(sum(rows), rest=rows[1:])"]
    rlm = dspy.RLM("rows: list[int] -> total: int, rest: list[int]", interpreter_factory=factory)
    with dspy.context(lm=scripted_model(*steps)):
        prediction = rlm(rows=[1, 2, 3])
    assert (prediction.total, prediction.rest) == (6, [2, 3])
    assert all("SUBMIT takes exactly these: total, rest" in each for each in outputs(prediction)[:2])
    assert "plain data" in outputs(prediction)[2]
    assert last_events(tmp_path / "logs") == ["session.end"]


def test_errors_go_back_to_the_model_with_what_was_printed(factory):
    with dspy.context(lm=scripted_model("def (", "print('so far')\n1 / 0", "x = 1", "SUBMIT('')")):
        seen = outputs(dspy.RLM("task -> answer", interpreter_factory=factory)(task="Go."))
    assert seen[0].startswith("[Error]") and "SyntaxError" in seen[0]
    assert "so far" in seen[1] and "ZeroDivisionError" in seen[1]
    assert "did you forget to print" in seen[2]


def test_llm_query_is_a_gated_tool_that_sees_the_callers_settings(tmp_path):
    steps = [{"plan": "Ask.", "code": "print(llm_query_batched(['a']))"}]
    steps += [{"plan": "Ask.", "code": "SUBMIT(llm_query('Colour?'))"}, {"answer": "blue"}]
    with InterpreterFactory(policy=Policy(allow=["tools.llm_query"]), audit=tmp_path / "logs") as factory:  # noqa: SIM117
        with dspy.context(lm=DummyLM(steps), interpreter_factory=factory):
            assert "blue" in dspy.RLM("task -> answer")(task="Go.").answer
    assert calls(tmp_path / "logs") == [
        ("tools.llm_query_batched", {"prompts": ["a"]}, "denied"),
        ("tools.llm_query", {"prompt": "Colour?"}, "ok"),
    ]


def test_async_tools_work_with_or_without_await(factory):
    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return 2 * n

    rlm = dspy.RLM("task -> answer: int", tools=[double], interpreter_factory=factory)
    with dspy.context(lm=scripted_model("SUBMIT(double(1) + await double(2))")):
        assert asyncio.run(rlm.acall(task="Go.")).answer == 6


def test_copies_of_a_module_share_the_runtime(factory):
    rlm = dspy.RLM("task -> answer", interpreter_factory=factory)
    assert copy.deepcopy(rlm)._interpreter_factory is factory


def test_the_prompt_does_not_offer_sub_agents(factory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dspy"), "propagate", True)
    model = scripted_model("SUBMIT('')")
    with dspy.context(lm=model):
        dspy.RLM("task -> answer", interpreter_factory=factory)(task="Go.")
    prompt = str(model.history[0]["messages"])
    assert "A sandbox with the standard library" in prompt and "Sub-agents" not in prompt
    assert "sub-agents are unavailable" in caplog.text


def test_flex_without_dspy_in_the_sandbox_names_the_fix(factory):
    with dspy.context(lm=scripted_model()), pytest.raises(CodeInterpreterError, match="Add imports="):
        dspy.Flex("task -> answer", interpreter_factory=factory)(task="Go.")


def test_an_interpreter_follows_the_protocol(factory):
    interpreter = factory()
    assert isinstance(interpreter, CodeInterpreter)
    assert interpreter.execute("x = n + 1", {"n": 1}) is None
    interpreter.tools["twice"] = lambda value, **rest: [2 * value, rest]
    assert interpreter.execute("print(x)\ntwice(x, a=1)") == "2\n[4, {'a': 1}]"
    assert interpreter.execute("SUBMIT(x)").output == {"output": 2}
    with pytest.raises(CodeInterpreterError, match="can't be passed"):
        interpreter.execute("1", {"n": object()})
    interpreter.shutdown()
    with pytest.raises(CodeInterpreterError, match="shut down"):
        interpreter.execute("x")


def test_the_documented_block_runs(capsys):
    run_documented("DSPy", model=scripted_model("SUBMIT(3 * price('tea'))"))
    assert capsys.readouterr().out == "12\n"


def test_the_model_is_told_of_a_picture_that_it_cannot_get(factory):
    with dspy.context(lm=scripted_model(showing(1), "SUBMIT('')")):
        seen = outputs(dspy.RLM("task -> answer", interpreter_factory=factory)(task="Go."))
    assert "Showed 1 image" in seen[0] and "can't reach you" in seen[0]
