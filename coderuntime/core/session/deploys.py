"""Whether an action still is what it was when a session called it, and if not, what has changed.

A log has each action's fingerprint, and the text that the model read. Only the fingerprint decides.
"""

import re
from typing import get_args

from coderuntime.core.binding.action import Action
from coderuntime.core.results import Effect


def difference(action: Action, fingerprint: str, stub: str) -> str | None:
    """None if it has at most gained optional parameters, which leave each older one its position."""
    was, now = stub.partition("\n")[0], action.signature
    candidates = _possibly_new(action, was)
    for effect in dict.fromkeys((action.effect, *get_args(Effect))):
        if any(action.fingerprint_without(new, effect) == fingerprint for new in candidates):
            return (
                None if effect == action.effect else f"had the effect {effect}, and now has {action.effect}"
            )
    if was and was != now:
        return f"has another signature now. It was {was}, and is {now}"
    details = [line.strip() for line in action.stub.split("\n") if line not in stub.split("\n")]
    return f"has another signature now, in a constraint or a nested type: {' '.join(details) or now}"


def _possibly_new(action: Action, was: str) -> list[set[str]]:
    """Sets of parameters that an earlier version may have lacked."""
    names, arguments = action.parameters, action.arguments
    optional = set(names) - set(action.schema.get("required", ()))
    keywords = names[arguments.positional :]
    unseen = {
        name for name in keywords if not re.search(rf"[( ]{re.escape(arguments.spellings[name])}\b", was)
    }
    tails = [set(names[at:]) for at in range(len(names) + 1)]
    tails += [set(names[at : arguments.positional]) | unseen for at in range(arguments.positional + 1)]
    return [each for each in tails if each <= optional]
