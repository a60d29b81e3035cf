"""`coderuntime audit`: one command for each question that a reviewer has."""

from coderuntime.cli import audit_integrity, audit_replay, audit_show, audit_views
from coderuntime.cli.options import log_flags, make_app

app = make_app("Read, verify, replay, export and prune the logs.")

app.command("list")(log_flags(audit_views.list_sessions))
app.command()(log_flags(audit_show.show))
app.command()(log_flags(audit_views.calls))
app.command()(log_flags(audit_views.report))
app.command()(log_flags(audit_integrity.verify))
app.command()(log_flags(audit_integrity.seal))
app.command()(log_flags(audit_replay.replay))
app.command()(log_flags(audit_views.export))
app.command()(log_flags(audit_integrity.prune))
