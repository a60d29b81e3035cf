"""`coderuntime run`: one snippet, one session."""

from typing import Annotated

import typer

from coderuntime.cli.options import AsJson, Inputs, Review, Settings, make_app, runtime_flags
from coderuntime.cli.snippet import run_snippet

app = make_app()


@app.command()
@runtime_flags
def run(
    settings: Settings,
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="The snippet's file, or - for stdin.")
    ] = None,
    code: Annotated[
        str | None, typer.Option("--code", "-c", metavar="CODE", help="The snippet itself.")
    ] = None,
    inputs: Inputs = None,
    review: Review = False,
    as_json: AsJson = False,
) -> None:
    """Run a snippet: confined, permitted by the policy, and logged.

    A call that a rule asks about prompts at a terminal. Elsewhere the run pauses, with exit status 3.
    """
    raise typer.Exit(run_snippet(settings, file, code, inputs or [], review, as_json))
