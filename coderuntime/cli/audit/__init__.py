"""`coderuntime audit`: one command for each question that a reviewer has."""

from coderuntime.cli.audit import (
    copy,
    erase,
    export,
    findings,
    listing,
    prune,
    questions,
    replay,
    show,
    verify,
)
from coderuntime.cli.audit.options import call_filters, session_filters
from coderuntime.cli.options import chain_flags, log_flags, make_app

app = make_app("Review, verify, replay, export, prune, erase and copy the logs.")

app.command()(log_flags(session_filters(findings.findings)))
app.command()(log_flags(findings.handle))
app.command("list")(log_flags(session_filters(listing.list_sessions)))
app.command()(log_flags(show.show))
app.command()(log_flags(call_filters(listing.calls)))
app.command()(log_flags(questions.trace))
app.command()(log_flags(session_filters(questions.sql)))
app.command()(log_flags(session_filters(export.report)))
app.command()(chain_flags(verify.verify))
app.command()(chain_flags(verify.seal))
app.command()(verify.keygen)
app.command()(log_flags(session_filters(replay.replay)))
app.command()(log_flags(call_filters(export.export)))
app.command()(chain_flags(prune.prune))
app.command()(log_flags(erase.erase))
app.command()(chain_flags(copy.copy))
