"""`coderuntime resume`: go on with a paused or crashed session."""

from typing import Annotated

import typer

from coderuntime.cli.logs import Log, in_store_of, one_log
from coderuntime.cli.model_options import ModelFlags, model_flags
from coderuntime.cli.options import AsJson, Review, Settings, make_app, runtime_flags
from coderuntime.cli.outcome import see_through, with_review
from coderuntime.cli.terminal import choose_approver, say
from coderuntime.core.journal.reader import read

app = make_app()
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Go on although actions that the session called have changed."),
]


@app.command()
@runtime_flags
@model_flags
def resume(
    settings: Settings,
    model: ModelFlags,
    log: Log,
    review: Review = False,
    accept_changes: AcceptChanges = False,
    as_json: AsJson = False,
) -> None:
    """Go on with a paused or crashed session. No earlier effect is repeated.

    Give the capabilities, the policy and the hooks again: the log records them, but grants nothing.
    """
    from coderuntime.agent import is_agent_log

    found = one_log(log, settings)
    start = next((record.fields for record in read(found)), {})
    has_staged = "fs" in start.get("staged", ()) and settings.root is not None
    settings = in_store_of(found, with_review(settings, review or has_staged))
    if is_agent_log(found):
        from coderuntime.cli.agent import resume_agent

        if accept_changes:  # Once is enough, so the agent's own resume needs no such option.
            with settings.make_runtime(approver="pause") as runtime:
                runtime.resume(found.session, accept_changes=True).close()
        resume_agent(found, settings, model, as_json)
    approver = choose_approver()
    with (
        settings.make_runtime(approver=approver) as runtime,
        runtime.resume(found.session, accept_changes=accept_changes) as session,
    ):
        if not session.open_run:
            say("No run is open in this session, so nothing is run. Its last result stands.")
        status = see_through(session, session.proceed, approver, settings, as_json)
    raise typer.Exit(status)
