"""`coderuntime agent`: a model does a task from start to finish."""

import sys
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from coderuntime.cli import outcome, terminal
from coderuntime.cli.logs import in_store_of, one_log
from coderuntime.cli.model_options import ModelFlags, make_agent, make_model, model_flags
from coderuntime.cli.options import AsJson, Inputs, Review, Settings, make_app, runtime_flags
from coderuntime.cli.snippet import parse_input
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.text import decode
from coderuntime.text import visible

if TYPE_CHECKING:
    from coderuntime.agent import AgentEvent, AgentResult

app = make_app()
_SHOWN_LINES, _SHOWN_CHARS = 12, 1200


@app.command()
@runtime_flags
@model_flags
def agent(
    settings: Settings,
    model: ModelFlags,
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="What to do, or - for stdin.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="LOG", help="Go on with a task that paused, crashed or stopped.")
    ] = None,
    inputs: Inputs = None,
    review: Review = False,
    as_json: AsJson = False,
) -> None:
    """Let a model do a task by writing snippets.

    The answer goes to stdout. Exit status 0 means that the model finished and every --verify passed.
    """
    if (task is None) == (resume is None) or (resume and inputs):
        raise ConfigError("Give a TASK, or else --resume LOG, which has its task and inputs already.")
    settings = outcome.with_review(settings, review)
    if resume is not None:
        resume_agent(one_log(resume, settings), settings, model, as_json)
    if task == "-":
        task = decode(sys.stdin.buffer.read(), "stdin")
    _work(settings, model, as_json, task or "", dict(map(parse_input, inputs or ())))


def resume_agent(log: StoredLog, settings: Settings, model: ModelFlags, as_json: bool) -> NoReturn:
    _work(in_store_of(log, settings), model, as_json, log, {})


def _work(
    settings: Settings, model: ModelFlags, as_json: bool, task: str | StoredLog, inputs: dict[str, Any]
) -> NoReturn:
    """Do a new task, or go on with the one in a log."""
    make_model(settings, model)  # A mistake in its flags should not wait for a sandbox to start.
    approver = terminal.choose_approver()
    withdraw = [approver.stop] if isinstance(approver, terminal.TerminalApprover) else []
    cancel, progress = threading.Event(), Progress(settings)
    on_event = None if as_json else progress
    with settings.make_runtime(approver=approver) as runtime:
        worker = make_agent(runtime, settings, model)
        if not isinstance(task, str):
            session = runtime.resume(task.session, capabilities=worker.capabilities)
            work = partial(worker.resume, session)
        else:
            session = runtime.session(labels=settings.labels, capabilities=worker.capabilities)
            work = partial(worker.run, task, session=session, inputs=inputs)
        with session:
            with terminal.interruptible(cancel.set, *withdraw) as interrupted:
                result = work(on_event=on_event, cancel=cancel)
            for each in withdraw:
                each()
            _report(result, session.log, as_json, progress.said)
            if model.debug:
                terminal.say(f"The raw exchange is in {model.debug}")
            if result.stop_reason == "paused":
                outcome.print_paused(session.log, result.pending, settings)
                raise typer.Exit(outcome.PAUSED)
            if interrupted.is_set():
                raise typer.Exit(outcome.INTERRUPTED)
            status = (
                outcome.review(session, settings, failed=not result.ok) if settings.staged else outcome.DONE
            )
    raise typer.Exit(status if result.ok else outcome.FAILED)


def _report(result: "AgentResult", log: Path, as_json: bool, on_screen: str) -> None:
    if as_json:
        terminal.print_json(result.to_data())
    elif result.answer is not None:
        if on_screen:
            terminal.write("\n", sys.stderr)
        if not (sys.stdout.isatty() and on_screen.strip() == result.answer):
            terminal.write(f"{result.answer}\n", sys.stdout)
    if result.error and result.stop_reason != "paused":
        terminal.say(f"coderuntime: {visible(result.error, one_line=True)}")
    if as_json or not result.steps:
        return
    if result.steps == 1 and "```python" in (result.answer or ""):
        terminal.say("The code in this answer was not run. For a model without tool calling, pass --fenced.")
    usage = result.usage
    verdict = {True: "verified", False: "a check failed", None: "not verified"}[result.verified]
    terminal.say(
        f"{result.stop_reason} after {result.steps} step{'s' * (result.steps != 1)}, {verdict}. "
        f"Tokens{' (estimated)' * usage.estimated}: {usage.input_tokens:,} in, {usage.output_tokens:,} out. "
        f"Log: {log}"
    )


class Progress:
    """Shows the work on stderr. The model's words and the retries show only at a terminal."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.said = ""
        """What the model has said on screen in this step."""
        self._live = sys.stderr.isatty()

    def __call__(self, event: "AgentEvent") -> None:
        match event.kind:
            case "request":
                self.said = ""
            case "text" if self._live:
                self.said += event.text
                terminal.write(event.text, sys.stderr)
            case "retry" if self._live:
                self.said = ""
                terminal.say(event.text)
            case "code" if event.text not in self.said:
                terminal.say(f"Step {event.step} runs:")
                terminal.quote(event.text)
            case "observation":
                terminal.say(f"Step {event.step} gives:")
                terminal.quote(_start_of(event.text))
                for line in outcome.save_pictures(event.outputs, self._settings):
                    terminal.say(line)
            case "check":
                verdict, _, detail = event.text.partition("\n")
                terminal.say(f"Check {verdict}")
                if detail:
                    terminal.quote(_start_of(detail))
            case "progress" if event.call:
                terminal.show_progress(event.call.name, event.text)
            case "call.end" if event.call and (event.call.effect != "read" or event.call.status != "ok"):
                on = "".join(f" {resource}" for resource in list(dict.fromkeys(event.call.resources))[:2])
                terminal.say(visible(f"  {event.call.name}{on}: {event.call.status}", one_line=True))


def _start_of(text: str) -> str:
    start = "\n".join(text[:_SHOWN_CHARS].split("\n")[:_SHOWN_LINES])
    return text if start == text else f"{start}\n... [{len(text) - len(start):,} more characters]"
