"""What a session tells the model when its variables go back to before a run that lost its worker."""

import re

from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.session.resumable import mentions

_DEFINED = re.compile(r"^(?:(?:async def|def|class) +(\w+)|(\w+(?:, ?\w+)*) ?=(?!=))", re.MULTILINE)
_MOST_NAMED = 100


def undone(history: History) -> tuple[str, ...]:
    """As `Recovery.lost` has it: the run's changes as a whole, and the new names that it plainly defines."""
    if (run := history.undone) is None:
        return ()
    names = {name for found in _DEFINED.findall(_text(run)) for name in re.findall(r"\w+", " ".join(found))}
    for earlier in history.lifetime if names else ():
        names.difference_update(mentions(_text(earlier), names))
    return (f"what run {run.start.integer('run')} assigned or changed", *sorted(names)[:_MOST_NAMED])


def _text(run: LoggedRun) -> str:
    """Its code, with its inputs as assignments."""
    start = run.start.redacted()
    code, inputs = start.value("code"), start.value("inputs", {})
    given = [f"{name} = ..." for name in inputs] if isinstance(inputs, dict) else []
    return "\n".join([*given, code if isinstance(code, str) else ""])
