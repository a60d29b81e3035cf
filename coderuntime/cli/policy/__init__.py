"""`coderuntime policy`: check a policy, explain a decision, suggest a policy from logs."""

from coderuntime.cli.options import log_flags, make_app, runtime_flags
from coderuntime.cli.policy.check import check
from coderuntime.cli.policy.explain import explain
from coderuntime.cli.policy.suggest import suggest

app = make_app("Check a policy, explain a decision, or suggest a policy from logs.")
app.command()(runtime_flags(check))
app.command()(runtime_flags(explain))
app.command()(log_flags(suggest))
