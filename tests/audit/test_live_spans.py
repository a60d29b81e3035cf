import asyncio
import json
import subprocess
import sys

import pytest

from coderuntime import Capability, Context, Policy, Runtime
from coderuntime.agent import Agent, ScriptedModel, ToolCall

trace = pytest.importorskip("opentelemetry.trace")
sdk = pytest.importorskip("opentelemetry.sdk.trace")

shop = Capability("shop", "A shop.")


def own_span(name):
    trace.get_tracer_provider().get_tracer("app").start_span(name).end()


@shop.action(effect="read", resource="customer")
def find(customer: str, ctx: Context) -> str:
    ctx.progress(message="This does not end the call's span.")
    own_span("query")
    return "result-private"


@shop.action(effect="read")
async def fetch(number: int) -> int:
    own_span("request")
    return number


@shop.action(effect="read")
def fail() -> None:
    raise ValueError("message-private")


@shop.action()
def refund() -> None: ...


class Ended(sdk.SpanProcessor, list):
    def on_end(self, span):
        self.append(span)

    def named(self, name):
        return [span for span in self if span.name == name]

    def path(self, span):
        parents = [each for each in self if span.parent and each.context.span_id == span.parent.span_id]
        return [*(self.path(parents[0]) if parents else ()), span.name]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    policy = Policy(allow=["shop.*"], deny=["shop.refund"])
    with Runtime([shop], policy=policy, audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture
def spans(monkeypatch):
    provider = sdk.TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(ended := Ended())
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # The real one can be set only once.
    ended.request = lambda: provider.get_tracer("app").start_as_current_span("app")
    return ended


def test_calls_on_any_thread_come_under_the_applications_span(runtime, spans):
    with spans.request():
        assert runtime.run("caps.shop.find.map(['a', 'b', 'c'])\ncaps.shop.fetch(1)").ok
    assert [spans.path(each) for each in spans.named("query")] == [
        ["app", "run", "execute_tool shop.find", "query"]
    ] * 3
    assert len({each.parent.span_id for each in spans.named("query")}) == 3
    assert spans.path(*spans.named("request")) == ["app", "run", "execute_tool shop.fetch", "request"]


def test_concurrent_async_runs_each_keep_their_own_trace(runtime, spans):
    async def handle(number):
        with spans.request():
            assert (await runtime.arun(f"caps.shop.fetch({number})")).value == number

    async def main():
        await asyncio.gather(handle(1), handle(2))

    asyncio.run(main())
    assert [spans.path(each)[:3] for each in spans.named("request")] == [
        ["app", "run", "execute_tool shop.fetch"]
    ] * 2
    assert len({each.context.trace_id for each in spans.named("request")}) == 2


def test_a_span_is_sent_while_its_run_goes_on_and_the_listener_still_hears(runtime, spans):
    seen = []
    with runtime.session() as session:
        session.run("caps.shop.find('a')\nprint('x')", on_event=lambda e: seen.append((e.kind, len(spans))))
    assert seen[:4] == [("call.start", 0), ("progress", 0), ("call.end", 2), ("stdout", 2)]
    attributes = spans.named("execute_tool shop.find")[0].attributes
    assert attributes["gen_ai.conversation.id"] == session.id
    assert (attributes["gen_ai.operation.name"], attributes["gen_ai.tool.name"]) == (
        "execute_tool",
        "shop.find",
    )


def test_spans_say_what_failed_and_hold_no_values(runtime, spans, monkeypatch):
    with runtime.session() as session:
        for code in ("caps.shop.find('who-private')", "caps.shop.fail()", "caps.shop.refund()"):
            session.run(code + "  # code-private")
        session.call("shop.name_private")
        assert "private" not in "".join(each.to_json() for each in spans)
        failures = {each.name: each.attributes.get("error.type") for each in spans}
        assert [failures[f"execute_tool shop.{name}"] for name in ("find", "fail", "refund")] == [
            None,
            "error",
            "denied",
        ]
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
        session.run("caps.shop.find('c42')")
    assert spans.named("execute_tool shop.find")[-1].attributes["coderuntime.resources"] == ("c42",)


def test_an_agent_has_its_turns_and_runs_under_it_by_the_conventions_names(runtime, spans):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as known

    model = ScriptedModel(
        [ToolCall("run_python", json.dumps({"code": "caps.shop.find('a')"})), "answer-private"]
    )
    with spans.request():
        assert Agent(runtime, model).run("task-private").stop_reason == "finished"
    assert spans.path(spans.named("chat scripted")[0]) == ["app", "invoke_agent", "chat scripted"]
    assert spans.path(*spans.named("query"))[:4] == ["app", "invoke_agent", "run", "execute_tool shop.find"]
    assert "private" not in "".join(each.to_json() for each in spans)
    ours = {name for each in spans for name in each.attributes if name.startswith("gen_ai.")}
    assert (
        {"gen_ai.usage.input_tokens"} < ours <= {each for each in vars(known).values() if type(each) is str}
    )
    operations = {each.attributes.get("gen_ai.operation.name") for each in spans} - {None}
    assert operations <= {each.value for each in known.GenAiOperationNameValues}


def test_a_processor_that_raises_costs_the_run_nothing(runtime, spans, monkeypatch):
    monkeypatch.setattr(Ended, "on_end", lambda self, span: span.name == "query" or 1 / 0)
    assert runtime.run("caps.shop.find('a')").value == "result-private"


def test_the_spans_can_be_switched_off(runtime, spans, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, coderuntime")
    assert runtime.run("caps.shop.find('a')").ok
    assert [each.name for each in spans] == ["query"]


def test_nothing_is_imported_until_the_application_sets_a_provider(tmp_path):
    program = f"""
import sys, coderuntime
with coderuntime.Runtime(audit={str(tmp_path)!r}) as runtime:
    assert runtime.run("1").ok and "opentelemetry" not in sys.modules
    import opentelemetry.trace
    assert runtime.run("1").ok and "coderuntime.audit.live_spans" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
