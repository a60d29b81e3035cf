"""The actions that a set of capabilities offers under a policy."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from coderuntime.core.binding.action import Action, Provider
from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.context import Protected
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy import Ledger, Policy
from coderuntime.core.wire.frames import unlisted
from coderuntime.core.wire.values import encode

_MOST_FITTED = 64


class Menu:
    """Immutable, so that a reload is a swap and a run never sees half of one."""

    def __init__(self, capabilities: Iterable[Provider], policy: Policy, protected: Protected) -> None:
        self.base = self
        """The runtime's menu that this one was made from."""
        self.capabilities: dict[str, Provider] = {}
        for capability in capabilities:
            if self.capabilities.setdefault(capability.name, capability) is not capability:
                raise ConfigError(f"Two capabilities are named {capability.name!r}. Rename one.")
        self.entries: dict[str, tuple[Action, Provider]] = {}
        self.offered: dict[str, tuple[str, list[Action]]] = {}
        """Without the actions that the policy can never allow. Calls to those still reach the gate."""
        for name, capability in sorted(self.capabilities.items()):
            for join in capability.join_hooks:
                join([other for other in self.capabilities.values() if other is not capability])
            actions = [action for _, action in sorted(capability.actions.items())]
            self.entries |= {action.name: (action, capability) for action in actions}
            possible = [
                each for each in actions if policy.might_allow(each.name, each.effect, each.operations)
            ]
            self.offered[name] = capability.description, possible
        policy.validate(
            {name: None if a.open_ended else a.parameters for name, (a, _) in self.entries.items()}
        )
        self.hooked = [each for each in self.capabilities.values() if each.start_hooks or each.close_hooks]
        sources = [*policy.sources, *(path for each in self.capabilities.values() for path in each.sources)]
        self.protected = Protected(
            protected.hidden, tuple(dict.fromkeys([*protected.readonly, *real_paths(sources)]))
        )
        streamed = [action.streams for action, _ in self.entries.values() if action.streams]
        self.wants_content = not streamed or any(map(policy._tests, streamed))
        """Whether what a snippet writes must cross whole where it can, because no digest would do."""
        self.signatures = encode({name: action.fingerprint for name, (action, _) in self.entries.items()})
        self._fitted: dict[frozenset[str], Menu] = {}
        self._take_offer()

    def for_session(self, ledger: Ledger) -> "Menu":
        """Without the actions that the session's labels rule out."""
        if not ledger.follows_labels:
            return self
        actions = self.actions().items()
        kept = frozenset(
            name for name, each in actions if ledger.might_allow(name, each.effect, each.operations)
        )
        if (menu := self._fitted.get(kept)) is None:
            menu = copy.copy(self)
            menu.offered = {
                name: (doc, [each for each in offered if each.name in kept])
                for name, (doc, offered) in self.offered.items()
            }
            menu._take_offer()
            if len(self._fitted) < _MOST_FITTED:
                self._fitted[kept] = menu
        return menu

    def replacing(self, capabilities: Iterable[Provider], policy: Policy) -> "Menu":
        added = list(capabilities)
        names = {each.name for each in added}
        kept = [each for name, each in self.capabilities.items() if name not in names]
        return Menu([*kept, *added], policy, self.protected)

    def actions(self) -> dict[str, Action]:
        return {action.name: action for _, actions in self.offered.values() for action in actions}

    def _take_offer(self) -> None:
        self.sensitive = {name: action for name, action in self.actions().items() if action.sensitive_args}
        """Only those that might be allowed: each lets a snippet name text for the log to leave out."""
        self.encoded = encode({name: self._for_worker(name) for name in self.offered})

    def _for_worker(self, name: str) -> dict[str, Any]:
        """What `help` shows, and what the search for certain mistakes needs. No decision rests on it."""
        (doc, offered), capability = self.offered[name], self.capabilities[name]
        actions = {each.name.partition(".")[2]: each for each in offered}
        return {
            "doc": doc,
            "actions": {short: each.stub for short, each in actions.items()},
            "effects": [short for short, each in actions.items() if each.effect != "read"],
            "parameters": {short: _parameters(each.arguments) for short, each in actions.items()},
            "unlisted": sorted(
                map(unlisted, {each.name for each in {*capability.actions.values()} - {*offered}})
            ),
            "modules": dict(capability.modules),
        }


def _parameters(arguments: Arguments) -> list[Any]:
    names = [name if name == spelling else [name, spelling] for name, spelling in arguments.spellings.items()]
    return [names, arguments.schema.get("required", []), arguments.positional, arguments.open_ended]


def real_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))
