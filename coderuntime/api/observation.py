"""The text that a model reads after a run, and the result of a run that is in the log."""

import re

from coderuntime import pictures
from coderuntime.api.effects import effects, remarks
from coderuntime.core.journal.history import LoggedRun
from coderuntime.core.results import Recovery, Result, RunError
from coderuntime.core.session.output import cut
from coderuntime.core.wire.values import encode

_STATE_LOST = "The session's variables are gone: define again what you need."
_TEXT_AS_DATA = re.compile(
    "string indices must be integers|'str' object has no attribute '(get|items|keys|values)'"
)


def observe(result: Result, shown: str, most: int, *, tool: bool = False) -> str:
    """`shown` is the last value. How the run ended comes last, and is the last thing to be shortened.

    A JSON `tool` call shows its whole result, so there is nothing in it to remark on.
    """
    remarked = remarks(result.calls, most // 5) if result.calls and not tool else ""
    crowded = result.stdout or result.stderr or result.outputs or remarked
    if result.status == "ok" and not (crowded or result.state_lost or result.recovery):
        return shorten(shown or "(no output)", most)
    ending = [_STATE_LOST] if result.state_lost else _losses(result.recovery, most // 8)
    if result.error is not None:
        error = result.error
        summary = f"{error.type}: {error.message}".removesuffix(": ")
        whole = error.traceback.rstrip()
        if error.message[:60] not in whole or error.type not in whole:
            whole = f"{whole}\n{summary}".lstrip()
        if _TEXT_AS_DATA.match(error.message):  # Many MCP tools give their JSON as text.
            whole += "\nThat value is a str. If it holds JSON, import json and parse it with json.loads."
        done = effects(result.calls, most // 4)
        ending[:0] = filter(None, [shorten(whole, most // 2 if done else most * 2 // 3), done])
    elif result.pending:
        names = ", ".join(sorted({request.name for request in result.pending}))
        ending.insert(0, f"Paused until someone approves {names}.")
    elif shown:
        ending.insert(0, shorten(shown, most * 3 // 4 if crowded else most))
    if remarked:
        ending.insert(0, remarked)
    if result.outputs:
        ending.insert(0, pictures.summary(result.outputs))
    room = most - sum(len(part) + 1 for part in ending)
    stderr = shorten(f"stderr:\n{result.stderr.rstrip()}", room // 3) if result.stderr else ""
    stdout, room = result.stdout.removesuffix("\n"), room - len(stderr) - 1
    if len(stdout) > room:
        kept = "" if result.state_lost else "; the printed text is in the variable _output"
        stdout = shorten(stdout, room, f" from {stdout.count(chr(10)) + 1:,} lines{kept}")
    return "\n".join(part for part in (stdout, stderr, *ending) if part)[-most:] or "(no output)"[:most]


def _losses(recovery: Recovery | None, most: int) -> list[str]:
    lines = []
    if recovery and recovery.lost:
        names = shorten(", ".join(recovery.lost), most)
        lines.append(f"The session was restored, and these were lost: {names}. Make again what you need.")
    if recovery and recovery.uncertain:
        names = shorten(", ".join(recovery.uncertain), most)
        lines.append(
            f"The session was restored by running its code again. That depends on {recovery.cause}, "
            f"so these may have lost their values and have others now: {names}."
        )
    return lines


def take_pictures(result: Result, shown: str) -> str:
    """Show the pictures in a JSON tool call's result, as a worker would. Gives the text for the rest."""
    if '"image/' not in shown or not pictures.records_in(result.value):
        return shown
    result.outputs, notes = pictures.shown_by(result.value)
    result.value = pictures.alone(result.value)
    return "\n".join([encode(pictures.labelled(result.value)).decode(), *notes])


def shorten(text: str, most: int, note: str = "") -> str:
    return text if len(text) <= most else cut(text, max(most, 0), len(text), note)


def past_result(run: LoggedRun, most: int) -> Result:
    """The result of a run that has ended."""
    end = run.end
    assert end is not None
    with end.blamed():
        error = end.value("error")
        result = Result(
            end.fields["status"],
            end.value("value"),
            str(end.value("stdout")),
            str(end.value("stderr")),
            RunError(**error) if error and "kind" in error else None,
            [call.as_result() for call in run.calls.values() if call.start],
            state_lost=not run.is_whole,
            session_id=end.text("session"),
            finished=bool(end.fields.get("finished")),
            outputs=pictures.from_log(end.value("outputs")),
        )
    shown = "" if result.value is None else repr(pictures.labelled(result.value))
    if "tool" in run.start.fields and pictures.records_in(result.value):
        shown = take_pictures(result, encode(result.value).decode())
    result.observation = observe(result, shown, most, tool="tool" in run.start.fields)
    return result
