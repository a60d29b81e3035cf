"""dspy inside the sandbox: Flex, and RLM's sub-agents."""

import textwrap

import pytest
from adapters.contract import ANYTHING, calls, run_documented, shop

from coderuntime import Limits, Policy, Runtime

dspy = pytest.importorskip("dspy", reason="needs the extra dspy")

import pydantic  # noqa: E402
from dspy.primitives.code_interpreter import CodeInterpreterError  # noqa: E402
from dspy.utils.dummies import DummyLM  # noqa: E402

from coderuntime.adapters.dspy import InterpreterFactory  # noqa: E402

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(
        policy=ANYTHING,
        imports=["dspy.adapters.types.image", "dspy.predict.rlm", "jsonschema", "pydantic"],
        audit=tmp_path_factory.mktemp("logs"),
    ) as made:
        yield made


@pytest.fixture
def logged(runtime):
    for log in runtime.audit.glob("*.jsonl"):
        log.unlink()
    return lambda: calls(runtime.audit)


def steps(*snippets):
    return [{"plan": "Next.", "code": code} for code in snippets]


def flex(runtime, body=None, signature="task -> answer", tools=(), **options):
    factory = InterpreterFactory(runtime=runtime, **options)
    module = dspy.Flex(signature, tools=list(tools), interpreter_factory=factory)
    if body:
        header = "class M(dspy.Module):\n    def forward(self, **inputs):\n"
        module.load_state({"module_src": header + textwrap.indent(body, " " * 8)})
    return module


def test_a_model_call_is_logged_and_reaches_the_hosts_trace(runtime, logged):
    with dspy.context(lm=DummyLM([{"answer": "4"}]), trace=[]):
        assert flex(runtime, signature="task -> answer: int")(task="2 + 2?").answer == 4
        assert [inputs for _, inputs, _ in dspy.settings.trace] == [{"task": "2 + 2?"}]
    assert [(name, status) for name, _, status in logged()] == [
        ("tools.dspy_lm", "ok"),
        ("tools.dspy_trace", "ok"),
    ]
    assert logged()[0][1]["prompt"]["inputs"] == {"task": "2 + 2?"}


def test_a_model_call_needs_a_rule(runtime):
    model = DummyLM([{"answer": "4"}])
    with dspy.context(lm=model), pytest.raises(CodeInterpreterError, match=r"tools\.dspy_lm"):
        flex(runtime, policy=Policy())(task="2 + 2?")
    assert model.history == []


def test_an_rlm_inside_flex_shares_its_session_and_its_counts(runtime, logged):
    tools, done = shop()
    rules = [{"decision": "allow", "calls": ["tools.refund"], "max_calls": 1}]
    policy = Policy(allow=["tools.price", "tools.dspy_*"], rules=rules)
    body = "refund(1)\nreturn dspy.RLM('task -> answer: int', tools=[price, refund])(**inputs)"
    model = DummyLM(steps("n = price('tea', 3)\nprint('n is', n)", "refund(n)", "import socket", "SUBMIT(n)"))
    with dspy.context(lm=model):
        assert flex(runtime, body, "task -> answer: int", tools, policy=policy)(task="Go.").answer == 12
    seen = str(model.history[-1]["messages"])
    assert "n is 12" in seen and "tools.refund" in seen and "no direct network" in seen
    assert done == [1] and len(list(runtime.audit.glob("*.jsonl"))) == 1
    assert [each for each in logged() if "dspy" not in each[0]] == [
        ("tools.refund", {"amount": 1}, "ok"),
        ("tools.price", {"item": "tea", "count": 3}, "ok"),
        ("tools.refund", {"amount": 12}, "denied"),
    ]


class Order(pydantic.BaseModel):
    item: str
    count: int


def test_the_users_types_cross_and_prints_do_no_harm(runtime):
    class Double(dspy.Signature):
        order: Order = dspy.InputField()
        answer: Order = dspy.OutputField()

    def double(order: Order) -> Order:
        return Order(item=order.item, count=2 * order.count)

    body = "print('working')\nreturn dspy.Prediction(answer=double(inputs['order']))"
    assert flex(runtime, body, Double, [double])(order=Order(item="tea", count=2)).answer.count == 4


def test_a_tool_gets_the_arguments_that_the_rules_saw(runtime, logged):
    got = []

    def send(to, **more):
        got.append({"to": to, **more})

    tagged = {"__dspy__": "enum", "import": "no.Such", "value": "boss"}
    flex(runtime, f"caps.tools.send({tagged}, cc=1)\nreturn dspy.Prediction(answer='')", tools=[send])(
        task=""
    )
    assert got == [{"to": tagged, "cc": 1}]
    assert logged()[0][1]["to"] == tagged


@pytest.mark.parametrize("kind", ["Image", "Audio", "File"])
def test_the_host_reads_no_file_that_the_sandbox_names(runtime, tmp_path, kind):
    canary = tmp_path / {"Image": "a.png", "Audio": "a.wav", "File": "a.txt"}[kind]
    canary.write_text("canary-canary-x")
    signature = {"signature": f"x: {kind} -> answer", "types": {kind: {"import": f"dspy.{kind}"}}}
    body = f"""
for x in [{str(canary)!r}, {{"url": {str(canary)!r}}}]:
    try:
        caps.tools.dspy_lm("adapter", {{"signature": {signature!r}, "inputs": {{"x": x}}}})
    except Exception:
        pass
return dspy.Prediction(answer="")"""
    model = DummyLM([{"answer": ""}] * 2)
    with dspy.context(lm=model):
        flex(runtime, body)(task="")
    sent = str(model.history)
    assert model.history and "canary-canary" not in sent and "Y2FuYXJ5LWNhbmFyeS14" not in sent


def test_other_modules_run_inside_flex(runtime):
    body = """
best = dspy.BestOfN(dspy.Predict("task -> a"), N=2, reward_fn=lambda _, p: p.a == "yes", threshold=1)
cost = dspy.ReAct("task -> b", tools=[price])
return dspy.Prediction(answer=best(**inputs).a + cost(**inputs).b + dspy.settings.lm("Hi")[0])"""
    script = [{"a": "no"}, {"a": "yes"}]
    for name, args in [("price", {"item": "jam"}), ("submit", {"b": "7"})]:
        script += [
            {
                "next_thought": "Next.",
                "tool_calls": dspy.ToolCalls.from_dict_list([{"name": name, "args": args}]),
            }
        ]
    model = DummyLM([*script, {"c": "hello"}])
    with dspy.context(lm=model):
        answer = flex(runtime, body, tools=shop()[0])(task="Go.").answer
    assert answer.startswith("yes7") and "hello" in answer


def test_nothing_happens_after_a_timeout(runtime):
    tools, done = shop()
    body = "while True:\n    pass\nrefund(1)"
    with pytest.raises(CodeInterpreterError, match=r"(?i)time"):
        flex(runtime, body, tools=tools, limits=Limits(wall_seconds=1))(task="")
    assert done == []


def test_rlm_has_sub_agents_and_takes_dspys_types(runtime, logged):
    tools, _ = shop()
    script = steps("print(price('jam'), llm_query('Hi'))\n1 / 0")
    script += [
        {"answer": "hello"},
        *steps("SUBMIT(dspy.Predict('q -> a')(q='?').a + photo.url[:10])"),
        {"a": "is "},
    ]
    rlm = dspy.RLM(
        "photo: dspy.Image -> answer", tools=tools, interpreter_factory=InterpreterFactory(runtime=runtime)
    )
    with dspy.context(lm=DummyLM(script)):
        prediction = rlm(photo=dspy.Image(url="data:image/png;base64,AAAA"))
    assert prediction.answer == "is data:image"
    assert all(each in prediction.trajectory[0]["output"] for each in ("7 ", "hello", "line 2"))
    assert [name for name, _, _ in logged()][:3] == ["tools.price", "tools.llm_query", "tools.dspy_lm"]


def test_the_documented_block_runs(capsys):
    run_documented("DSPy's Flex and sub-agents", model=DummyLM(steps("SUBMIT(3 * price('tea'))")))
    assert capsys.readouterr().out == "12\n"
