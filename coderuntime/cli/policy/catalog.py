"""The actions that a policy is read against."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from coderuntime.config import Settings
from coderuntime.core.errors import CodeRuntimeError
from coderuntime.core.policy import Policy
from coderuntime.core.policy.rules import Rule

if TYPE_CHECKING:
    from coderuntime.authoring.action import Action

_BUILT_IN = frozenset({"fs", "http", "shell", "git", "db"})


def rules_of(policy: Policy) -> list[list[Rule]]:
    return [list(layer.rules) for layer in policy._layers]


def catalog(settings: Settings, calls: Iterable[str]) -> dict[str, "Action"]:
    """The actions of the configured capabilities, and of the built-in ones that `calls` might mean."""
    from coderuntime.authoring.loading import load

    capabilities = settings.capabilities()
    wanted = {call.partition(".")[0] for call in calls}
    loaded = {capability.name for capability in capabilities}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".git").mkdir()
        Path(folder, ".git", "HEAD").touch()
        for name in sorted(_BUILT_IN):
            if name in loaded or (name not in wanted and wanted <= loaded | _BUILT_IN):
                continue
            try:  # Made only for the names of its actions, and never started.
                capabilities += load(name, root=Path(folder))
            except CodeRuntimeError:
                continue
    return {action.name: action for capability in capabilities for action in capability.actions.values()}
