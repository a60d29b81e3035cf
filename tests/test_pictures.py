"""Pictures from handlers, their limits, and their place in the log and the report."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from drawn import camera, dot, encoded, png, showing
from inline_command import command
from sessions import records

from coderuntime import Hook, Limits, Output, Policy, Redact, ReplayError, Runtime, WithPictures
from coderuntime.agent import Agent, ScriptedModel, ToolCall
from coderuntime.audit import report
from coderuntime.audit.replay import replay
from coderuntime.audit.verify import verify_log
from coderuntime.core import pictures
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.wire import frames

POLICY = Policy(allow=["camera.*"], ask=["camera.publish"])
SVG = b"<svg xmlns='http://www.w3.org/2000/svg' onload='alert(1)'/>"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([camera()], policy=POLICY, approver="pause", audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def logged(runtime, code):
    with runtime.session() as session:
        return session.run(code), session.log


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def images_in(page):
    return re.findall(r'<img src="([^"]*)"', page)


@pytest.mark.parametrize(
    ("code", "shades"),
    [
        ("caps.camera.snap(5)", [5]),
        ("photo = caps.camera.snap(5)", [5]),
        ("display(caps.camera.snap(5))", [5]),
        ("print(caps.camera.album())", [1, 2]),
        ("caps.camera.snap.map([3, 3, 4])", [3, 3, 4]),
        ("await caps.camera.snap.aio(6)", [6]),
        (f"{showing(9)}\ncaps.camera.snap(5)\n{showing(8)}\n1 / 0", [9, 5, 8]),
    ],
)
def test_a_handlers_picture_is_shown_once_and_never_printed(runtime, code, shades):
    result = runtime.run(code)
    assert result.outputs == [dot(shade) for shade in shades]
    assert f"[Showed {len(shades)} image" in result.observation
    assert "IHDR" not in result.observation or result.error


@pytest.mark.parametrize(
    "code", ["caps.camera.snap(0, 100_000)", f"{{'mime': 'image/png', 'data': {png()!r} + bytes(100_000)}}"]
)
def test_a_picture_as_the_last_expression_is_named_in_a_few_words(runtime, code):
    result = runtime.run(code)
    assert result.value == {"mime": "image/png", "data": png(0, 100_000)}
    assert (
        result.observation == "[Showed 1 image.]\n{'mime': 'image/png', 'data': <image/png, 100,067 bytes>}"
    )


def test_an_output_that_could_not_be_shown_is_refused_where_it_is_made(runtime):
    for mime in ("png", "IMAGE/PNG", "application/pdf", None):
        with pytest.raises(ValueError, match='such as "image/png"'):
            Output(mime, png())
    with pytest.raises(TypeError, match="not a str"):
        Output("image/png", encoded())
    assert runtime.run("caps.camera.measure({'mime': 'png', 'data': b''})").error.kind == "invalid_call"


def test_a_model_that_imports_ipython_is_told_of_display(runtime):
    assert "display() is built in" in runtime.run("from IPython.display import display").observation


def test_a_snippet_can_keep_a_picture_and_pass_it_on(runtime):
    with runtime.session() as session:
        assert session.run("photo = caps.camera.snap()\ncaps.camera.measure(photo)").value == len(png())
        assert session.run("photo['mime']").outputs == []
        assert session.run("photo").outputs == [dot()]


def test_a_json_tool_call_shows_its_pictures_also_after_a_resume(runtime):
    with runtime.session() as session:
        result = session.call("camera.album")
    assert result.outputs == [dot(1), dot(2)]
    assert "Two" in result.observation and encoded(1) not in result.observation
    with runtime.resume(session.id) as again:
        recalled = again.proceed()
    assert (recalled.outputs, recalled.observation) == (result.outputs, result.observation)


def test_a_pictures_type_comes_from_its_bytes_and_svg_is_none(runtime):
    assert runtime.run(f"caps.camera.claim('image/\"><b>', {png()!r})").outputs == [dot()]
    for mime in ("image/svg+xml", "image/png"):
        code = f"caps.camera.claim({mime!r}, {SVG!r})"
        with runtime.session() as session:
            for result in (session.run(code), session.call("camera.claim", {"mime": mime, "data": SVG})):
                assert result.ok and result.outputs == []
                assert "not a PNG, JPEG, GIF or WebP" in result.observation


@pytest.mark.parametrize(
    ("code", "count", "said"),
    [
        (showing(*range(25)), 20, "at most 20 images"),
        (f"display({png()!r} + bytes(3_750_000))", 0, "over the limit of 3,750,000 bytes"),
        (f"for n in range(5): display({png()!r} + bytes(3_500_000))", 4, "15,000,000 bytes"),
        ("display(caps.camera.snap.map(range(50))[40])", 11, "only the first 10 from calls"),
    ],
    ids=["number", "size", "total", "from calls"],
)
def test_pictures_past_a_limit_are_left_out_with_one_note(runtime, code, count, said):
    result = runtime.run(code)
    assert (result.status, len(result.outputs), result.observation.count(said)) == ("ok", count, 1)


@pytest.mark.parametrize(
    ("data", "times", "kept"),
    [(repr(SVG), 1, 0), (repr(png()), 21, 20), (f"{png()!r} + bytes({pictures.MOST_BYTES})", 1, 0)],
    ids=["kind", "number", "size"],
)
def test_the_host_holds_a_worker_to_the_limits_on_pictures(make_runtime, data, times, kept):
    code = "from coderuntime.worker.scratch import scratch\n"
    code += f"for _ in range({times}): scratch.channel.send({frames.PICTURE}, {data})"
    result = make_runtime(_language=False).run(code)
    assert (result.error.kind, len(result.outputs)) == ("crashed", kept)
    assert "sent a picture" in result.error.message


def test_a_hook_can_withhold_a_picture(make_runtime):
    runtime = make_runtime([camera()], policy=POLICY, hooks=[Hook(after=lambda call, result: Redact("no"))])
    assert runtime.run("caps.camera.snap()").outputs == []


def test_a_pause_and_a_resume_keep_the_pictures(runtime):
    with runtime.session() as session:
        assert session.run(showing(1)).outputs == [dot(1)]
        paused = session.run(f"caps.camera.snap(2)\ncaps.camera.publish()\n{showing(3)}")
    assert (paused.status, paused.outputs) == ("paused", [dot(2)])
    runtime.decide(session.id, paused.pending[0].id, True)
    for _ in range(2):  # The second time it comes from the log.
        with runtime.resume(session.id) as again:
            assert again.proceed().outputs == [dot(2), dot(3)]
    replay(LogFile(session.log))


def test_a_replay_notices_another_picture(runtime, monkeypatch):
    _, log = logged(runtime, showing(1))
    monkeypatch.setattr(pictures, "picture", lambda data: dot(2))
    with pytest.raises(ReplayError, match="its outputs"):
        replay(LogFile(log))


def test_a_large_picture_is_verified_and_pruned_with_its_log(make_runtime, tmp_path):
    _, log = logged(make_runtime(), f"display({png()!r} + bytes(50_000))")
    assert verify_log(LogFile(log)).ok
    stored = log.with_suffix("") / records(log, "run.end")[0]["outputs"]["$sha256"]
    original = stored.read_bytes()
    stored.write_bytes(original.replace(b"AAAA", b"BBBB"))
    assert not verify_log(LogFile(log)).ok
    assert images_in(report.render_report(log)) == []
    stored.write_bytes(original)
    assert command("audit", "prune", "--audit", log.parent, "--before", "2999-01-01").status == 0
    assert not stored.exists()


def test_a_sensitive_picture_stays_out_of_the_log(make_runtime, tmp_path):
    result, log = logged(make_runtime([camera()], policy=POLICY), "caps.camera.passport()")
    assert result.outputs == [dot(77)]
    assert encoded(77)[:-4].encode() not in everything_in(tmp_path)
    assert "outputs" in records(log, "run.end")[0]["redacted"]
    assert images_in(report.render_report(log)) == []


def test_a_log_of_digests_holds_no_picture(make_runtime, tmp_path):
    result, log = logged(
        make_runtime([camera()], policy=POLICY, audit_values="digests"), "caps.camera.snap()"
    )
    assert result.outputs == [dot()]
    assert encoded()[:20].encode() not in everything_in(tmp_path)
    assert "not stored" in report.render_report(log)


def test_pictures_count_against_the_logs_limit(make_runtime):
    result = make_runtime(limits=Limits(log_mb=1)).run(f"display({png()!r} + bytes(2_000_000))")
    assert (result.error.kind, result.outputs) == ("budget", [])


def test_a_run_that_shows_nothing_logs_nothing_more(runtime):
    assert "outputs" not in records(logged(runtime, "display(1)")[1], "run.end")[0]


def test_the_report_shows_only_raster_pictures_whatever_the_log_claims(runtime, tmp_path):
    _, log = logged(runtime, showing(1))
    lines = records(log)
    [end] = [each for each in lines if each["event"] == "run.end"]
    for mime, data in (("image/svg+xml", SVG), ("image/png", SVG), ('image/"onerror="alert(1)', png(2))):
        end["outputs"].append(
            {"mime": mime, "data": {"$type": "bytes", "value": base64.b64encode(data).decode()}}
        )
    (edited := tmp_path / log.name).write_text("".join(json.dumps(each) + "\n" for each in lines))
    page = report.render_report(edited)
    assert images_in(page) == [f"data:image/png;base64,{encoded(shade)}" for shade in (1, 2)]
    assert "alert(1)" not in page and "img-src data:;" in report.content_security_policy()


def test_the_report_says_what_it_had_no_room_for(runtime, monkeypatch):
    room = report._PictureRoom(count=2)
    monkeypatch.setattr(report, "_PictureRoom", lambda: room)
    page = report.render_report(logged(runtime, showing(1, 2, 3))[1])
    assert len(images_in(page)) == 2 and "1 image did not fit" in page


def test_the_command_saves_each_picture_and_prints_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    arguments = "run", "--audit", str(tmp_path / "logs"), "-c", f"{showing(1, 2)}\nrange(3)"
    value, *saved = command(*arguments).out.splitlines()
    assert value == "range(0, 3)"
    assert [Path(line.removeprefix("Image saved to ")).read_bytes() for line in saved] == [png(1), png(2)]
    printed = command(*arguments, "--json").json
    assert printed["outputs"] == [{"mime": "image/png", "data": encoded(shade)} for shade in (1, 2)]


HOST = """
import sys
from drawn import camera, png
from coderuntime import Policy, Runtime
from coderuntime.adapters.clients import answer
from coderuntime.agent import Agent, ScriptedModel
from coderuntime.audit.report import render_report
from coderuntime.cli.outcome import save_pictures
from coderuntime.config import load_settings

broken = png()[:8] + b"No decoder could read this."
code = f"display({broken!r})\\nphoto = caps.camera.snap()"
with Runtime([camera()], policy=Policy(allow=["*"]), audit="logs") as runtime, runtime.session() as session:
    outputs = session.run(code).outputs
    assert [each.data for each in outputs] == [broken, png()]
    assert len(save_pictures(outputs, load_settings([]))) == render_report(session.log).count("<img ") == 2
    reply = answer(session, {"type": "tool_use", "id": "c", "name": "run_python", "input": {"code": code}})
    assert len(reply["content"]) == 3
    Agent(runtime, model := ScriptedModel([f"```python\\n{code}\\n```", "done"]), fenced=True).run("Go.")
    assert list(model.requests[-1].messages[-1].outputs) == outputs
print([name for name in sys.modules if name.partition(".")[0] in ("PIL", "matplotlib")])
"""


def test_the_host_passes_a_picture_on_without_decoding_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", HOST], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_only_the_smolagents_adapter_imports_a_decoder():
    root = Path(__file__).parents[1]
    sources = [*root.glob("coderuntime/**/*.py"), *root.glob("capabilities/**/*.py")]
    decoder = re.compile(r"(?m)^\s*(from|import) (PIL|matplotlib|cv2|imageio)\b")
    found = [each for each in sources if "worker" not in each.parts[-2:] and decoder.search(each.read_text())]
    assert found == [root / "coderuntime/adapters/_smolagents_images.py"]


def test_a_listener_hears_of_each_picture_between_the_prints_around_it(runtime):
    heard = []
    runtime.run(f"print('a')\n{showing(1)}\nprint('b')\n{showing(2)}", on_event=WithPictures(heard.append))
    assert [each.text or each.outputs for each in heard] == ["a\n", (dot(1),), "b\n", (dot(2),)]


def test_a_listener_that_did_not_ask_for_pictures_gets_only_events_with_text_or_a_call(runtime):
    heard = []
    assert runtime.run(f"print('a')\n{showing(1)}", on_event=heard.append).outputs == [dot(1)]
    assert [each.kind for each in heard] == ["stdout"]


@pytest.mark.parametrize("asks", [False, True])
def test_an_agent_tells_of_a_picture_before_its_observation_only_if_asked(runtime, asks):
    model, heard = ScriptedModel([ToolCall("run_python", json.dumps({"code": showing(1)})), "Done."]), []
    streamed = [
        *Agent(runtime, model).stream("Draw.", on_event=WithPictures(heard.append) if asks else heard.append)
    ]
    assert [each.kind for each in heard if each.outputs] == ["picture"] * asks + ["observation"]
    assert streamed == heard
