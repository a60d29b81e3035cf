"""A handler's reports, from `ctx.progress` to each kind of listener."""

import asyncio
import json
import time

import pytest

from coderuntime import Capability, Context, Policy, Runtime
from coderuntime.agent import Agent, ScriptedModel, ToolCall
from coderuntime.cli.agent import Progress
from coderuntime.cli.terminal import Printer
from coderuntime.service.feeds import Feed

job, kept = Capability("job"), []


@job.action(effect="read")
def count(ctx: Context, total: int) -> str:
    for done in range(1, total + 1):
        ctx.progress(done, total, "rows")
    kept.append(ctx)
    return "counted"


@job.action(effect="read", sensitive="password")
async def say(ctx: Context, text: str = "", password: str = "") -> None:
    ctx.conceal("concealed-key")
    ctx.progress(float("nan"), message=text.format(password=password, context=ctx.context))


@job.action(effect="read")
def vast(ctx: Context) -> None:
    ctx.progress(1, 10**400)
    ctx.progress(-(10**400), message="far")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([job], policy=Policy(allow=["job.*"]), audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def heard(runtime, code, **options):
    events = []
    result = runtime.run(code, on_event=events.append, **options)
    assert result.ok, result.error
    return events


def test_reports_come_between_the_start_and_the_end_of_their_call(runtime):
    events = heard(runtime, "caps.job.count(2)")
    assert [(each.kind, each.text, each.done, each.total, each.call.name) for each in events] == [
        ("call.start", "", None, None, "job.count"),
        ("progress", "1 of 2: rows", 1, 2, "job.count"),
        ("progress", "2 of 2: rows", 2, 2, "job.count"),
        ("call.end", "", None, None, "job.count"),
    ]


def test_a_report_has_both_text_and_a_call_for_listeners_that_expect_one_of_them(runtime):
    _, event, _ = heard(runtime, "caps.job.say()")
    assert (event.text, event.call.status, event.done) == ("working", "running", None)


def test_a_count_too_large_for_a_float_is_left_out(runtime):
    reports = heard(runtime, "caps.job.vast()")[1:-1]
    assert [(each.text, each.done, each.total) for each in reports] == [("1", 1, None), ("far", None, None)]


def test_a_flood_of_reports_is_thinned_but_keeps_the_last(runtime):
    began = time.monotonic()
    reports = heard(runtime, "caps.job.count(20_000)")[1:-1]
    assert 11 <= len(reports) <= 12 + 4 * (time.monotonic() - began)
    assert reports[-1].done == 20_000


def test_a_report_after_its_call_has_ended_goes_nowhere(runtime):
    kinds = []

    def listen(event):
        kinds.append(event.kind)
        if event.kind == "stdout":
            kept[-1].progress(message="late")

    assert runtime.run("print(caps.job.count(0))", on_event=listen).ok
    assert "stdout" in kinds
    assert "progress" not in kinds


def test_a_report_holds_no_known_secret_even_where_it_is_cut(runtime):
    message = "{password} concealed-key {context[token]}".ljust(303, "-") + "{password}" * 2
    code = f"caps.job.say({message!r}, 'hunter22')"
    text = heard(runtime, code, context={"token": "tok-123456"})[1].text
    assert text.startswith("[redacted] [redacted] [redacted]-")
    assert len(text) == 300
    assert "hunt" not in text


def test_a_terminal_shows_a_report_as_one_line_of_text(runtime, capsys):
    runtime.run(r"caps.job.say('a\x1b[2J\nApproval needed')", on_event=Printer(1000, lambda: None))
    out, err = capsys.readouterr()
    assert (out, err.strip()) == ("", r"job.say ... a\x1b[2J\nApproval needed")


def test_an_agent_passes_a_report_on_and_its_command_shows_it(runtime, capsys):
    model = ScriptedModel([ToolCall("run_python", json.dumps({"code": "caps.job.count(1)"})), "Done."])
    [event] = [each for each in Agent(runtime, model).stream("Count.") if each.kind == "progress"]
    assert (event.step, event.done, event.total) == (1, 1, 1)
    Progress(None)(event)
    assert capsys.readouterr().err.strip() == "job.count ... 1 of 1: rows"


def test_the_services_feed_carries_the_counts(runtime):
    feed = Feed()
    runtime.run("caps.job.count(1)", on_event=feed.hear)
    entry = feed.after(0)[0][1]
    data = json.loads(entry.data)
    assert (entry.kind, data["text"], data["done"], data["total"]) == ("progress", "1 of 1: rows", 1, 1)


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
def test_an_mcp_client_gets_progress_that_always_rises(runtime, mode):
    mcp = pytest.importorskip("mcp")
    from coderuntime.adapters.mcp import menu
    from coderuntime.adapters.mcp.server import CodeServer

    reports = []

    async def note(*report):
        reports.append(report)

    async def main():
        server = CodeServer(runtime, max_sessions=1, idle_seconds=60, labels=None)
        async with mcp.Client(server.server, mode=mode) as client:
            code = "caps.job.count(2), caps.job.count(1)"
            await client.call_tool(menu.RUN, {"code": code}, progress_callback=note)
        await server.clients.close()

    asyncio.run(main())
    assert reports == [
        (1, 2, "job.count: 1 of 2: rows"),
        (2, 2, "job.count: 2 of 2: rows"),
        (3, None, "job.count: 1 of 1: rows"),
    ]
