"""`coderuntime approve`: answer a request that paused a run."""

from typing import Annotated

import typer

from coderuntime.cli.logs import Log, one_log
from coderuntime.cli.options import Settings, log_flags, make_app
from coderuntime.cli.terminal import say
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.core.results import Approval
from coderuntime.core.session import approvals

app = make_app()


@app.command()
@log_flags
def approve(
    settings: Settings,
    log: Log,
    request: Annotated[str, typer.Argument(metavar="REQUEST", help="The request's id.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="Who answers, for the log.")],
    deny: Annotated[bool, typer.Option("--deny", help="Refuse the call.")] = False,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why. The snippet sees a refusal's reason.")
    ] = "",
) -> None:
    """Answer a request that paused a run. Nothing runs until `coderuntime resume`."""
    if not by.strip():
        raise ConfigError("--by needs the name of whoever answers.")
    answer = Approval(not deny, by, reason, "cli")
    approvals.decide(one_log(log, settings), request, answer, read_key(settings.audit_key_file))
    say(f"{'Refused' if deny else 'Approved'} {request}. The run goes on with `coderuntime resume`.")
