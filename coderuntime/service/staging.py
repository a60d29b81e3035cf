"""What the task store keeps of a session's staged changes."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from coderuntime.api.forms import SessionForms


def staged(session: SessionForms) -> dict[str, Any]:
    """The columns of a session's row that say what waits for review."""
    files = [asdict(each) for each in session.changes().files]
    return {"staged": len(files), "changes": json.dumps(files)}


def digest(changes: str) -> str:
    """Names a set of changes, so that a commit or a discard takes only what its reviewer saw."""
    return hashlib.sha256(changes.encode()).hexdigest()
