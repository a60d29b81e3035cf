"""The actions that a set of capabilities offers under a policy."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coderuntime.core.binding.action import Action, Provider
from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.context import Protected, usual_kind
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.common import Common
from coderuntime.core.journal.store import INLINE_BYTES
from coderuntime.core.policy import Ledger, Policy
from coderuntime.core.wire.frames import unlisted
from coderuntime.core.wire.values import encode

_MOST_VARIANTS = 64


class Menu:
    """Immutable, so that a reload is a swap and a run never sees half of one."""

    def __init__(self, capabilities: Iterable[Provider], policy: Policy, protected: Protected) -> None:
        self.base = self
        """The runtime's menu that this one was made from."""
        self.capabilities: dict[str, Provider] = {}
        for capability in capabilities:
            if self.capabilities.setdefault(capability.name, capability) is not capability:
                raise ConfigError(f"Two capabilities are named {capability.name!r}. Rename one.")
        self.versions = self.versions_now(self.capabilities)
        self.entries: dict[str, tuple[Action, Provider]] = {}
        self.offered: dict[str, tuple[str, list[Action]]] = {}
        """Without the actions that the policy can never allow. Calls to those still reach the gate."""
        for name, capability in sorted(self.capabilities.items()):
            self._join(capability)
            actions = self._enter(capability)
            possible = [
                each for each in actions if policy.might_allow(each.name, each.effect, each.operations)
            ]
            self.offered[name] = capability.description, possible
        policy.validate(
            {name: None if a.open_ended else a.parameters for name, (a, _) in self.entries.items()}
        )
        self.hooked = _hooked(self.capabilities.values())
        sources = [*policy.sources, *(path for each in self.capabilities.values() for path in each.sources)]
        secret = [path for each in self.capabilities.values() for path in each.secret_files]
        self.protected = replace(
            protected,
            hidden=tuple(dict.fromkeys([*protected.hidden, *real_paths(secret)])),
            readonly=tuple(dict.fromkeys([*protected.readonly, *real_paths(sources)])),
        )
        streamed = [action.streams for action, _ in self.entries.values() if action.streams]
        self.wants_content = not streamed or any(map(policy._tests, streamed))
        """Whether what a snippet writes must cross whole where it can, because no digest would do."""
        self.signatures = Common(encode({name: each.fingerprint for name, (each, _) in self.entries.items()}))
        self._rooted = dict.fromkeys(name for name in self.entries if usual_kind(name) == "path")
        self._variants: dict[object, Menu] = {}
        self._take_offer()

    def narrowed(self, policy: Policy) -> "Menu":
        """Under a stricter policy. Sessions whose policies have one shape share the work."""
        policy.validate(self._rooted)  # The one check that looks at resources.
        return self._variant(_policy_shape(policy), lambda: self.replacing((), policy))

    def with_own(self, own: Sequence[Provider], policy: Policy, ledger: Ledger) -> "Menu":
        """For a session with capabilities of its own. Where those look alike, sessions share the work."""
        versions = {each.name: each.actions_version for each in own if each.actions_version}
        key = _policy_shape(policy), ledger.follows_labels and ledger.shape, *map(_shape, own)
        rest = self._variant(key, lambda: self.replacing(own, policy).for_session(ledger)._without(own))
        policy.validate(rest._rooted)
        menu = copy.copy(rest)
        menu.capabilities = rest.capabilities | {each.name: each for each in own}
        menu.versions = rest.versions | versions
        menu.entries, menu.offered, menu.sensitive = {**rest.entries}, {**rest.offered}, {**rest.sensitive}
        for capability in own:
            actions = menu._enter(capability)
            offered = [each for each in actions if each.name in rest._names]
            menu.offered[capability.name] = capability.description, offered
            menu.sensitive |= {each.name: each for each in offered if each.sensitive_args}
        for capability in menu.capabilities.values():
            menu._join(capability)
        menu.hooked = rest.hooked + _hooked(own)
        menu.offered = dict(sorted(menu.offered.items()))
        return menu

    def versions_now(self, names: Iterable[str]) -> dict[str, int]:
        return {name: now for name in names if (now := self.capabilities[name].actions_version)}

    def is_outdated(self) -> bool:
        """Whether a capability has changed its actions since."""
        return self.versions != self.versions_now(self.versions)

    def for_session(self, ledger: Ledger) -> "Menu":
        """Without the actions that the session's labels rule out."""
        return self._variant(ledger.shape, lambda: self._fit(ledger)) if ledger.follows_labels else self

    def part(self, name: str) -> bytes:
        """For a worker: the menu with only this action, or with no name the whole of it."""
        if not name:
            return self.encoded.data
        action, capability = self.entries.get(name, (None, None))
        if action is None or capability is None:
            return b"{}"
        offered = [action] if name in self._names else []
        return encode({capability.name: _for_worker(offered, {action} - {*offered})})

    def replacing(self, capabilities: Iterable[Provider], policy: Policy) -> "Menu":
        added = list(capabilities)
        names = {each.name for each in added}
        kept = [each for name, each in self.capabilities.items() if name not in names]
        return Menu([*kept, *added], policy, self.protected)

    def actions(self) -> dict[str, Action]:
        return {action.name: action for _, actions in self.offered.values() for action in actions}

    def _join(self, capability: Provider) -> None:
        for join in capability.join_hooks:
            join([other for other in self.capabilities.values() if other is not capability])

    def _enter(self, capability: Provider) -> list[Action]:
        actions = [action for _, action in sorted(capability.actions.items())]
        self.entries |= {action.name: (action, capability) for action in actions}
        return actions

    def _without(self, own: Sequence[Provider]) -> "Menu":
        """It still describes them, but keeps nothing alive that belongs to one session."""
        menu, names = copy.copy(self), {each.name for each in own}
        for field in ("capabilities", "versions", "entries", "offered", "sensitive"):
            items = getattr(self, field).items()
            setattr(menu, field, {key: each for key, each in items if key.partition(".")[0] not in names})
        menu.hooked, menu._variants = [each for each in self.hooked if each.name not in names], {}
        return menu

    def _variant(self, key: object, make: Callable[[], "Menu"]) -> "Menu":
        if (menu := self._variants.get(key)) is None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            menu = make()
            menu.base, self._variants[key] = self.base, menu
        return menu

    def _fit(self, ledger: Ledger) -> "Menu":
        menu = copy.copy(self)
        menu.offered = {
            name: (
                doc,
                [each for each in offered if ledger.might_allow(each.name, each.effect, each.operations)],
            )
            for name, (doc, offered) in self.offered.items()
        }
        menu._take_offer()
        return menu

    def _take_offer(self) -> None:
        self._names = frozenset(actions := self.actions())
        self.sensitive = {name: action for name, action in actions.items() if action.sensitive_args}
        """Only those that might be allowed: each lets a snippet name text for the log to leave out."""
        outline, whole = {}, {}
        for name, (doc, offered) in self.offered.items():
            capability = self.capabilities[name]
            outline[name] = {"doc": doc, "modules": dict(capability.modules)}
            whole[name] = outline[name] | _for_worker(offered, {*capability.actions.values()} - {*offered})
        self.encoded = Common(encode(whole))
        self.outline = self.encoded.data
        """What a new worker is sent. Of a large menu, it asks for each `part` that it needs."""
        if len(self.outline) > INLINE_BYTES:
            digest, _ = self.encoded.stored(None)  # A worker keeps those parts until the outline differs.
            self.outline = encode({name: each | {"digest": digest} for name, each in outline.items()})


def _hooked(capabilities: Iterable[Provider]) -> list[Provider]:
    return [each for each in capabilities if each.start_hooks or each.close_hooks]


def _policy_shape(policy: Policy) -> object:
    return "policy", policy.sources, *(layer.shape for layer in policy._layers)


def _shape(capability: Provider) -> object:
    """All that a menu takes from it, other than the objects themselves."""
    actions = [*capability.actions.values()]
    return (
        (capability.name, capability.description, *capability.modules.items()),
        (real_paths(capability.sources), real_paths(capability.secret_files)),
        *((each.fingerprint, each.operations, each.streams) for each in actions),
        encode(_for_worker(actions, set())),
    )


def _for_worker(offered: list[Action], others: set[Action]) -> dict[str, Any]:
    """What `help` shows, and what the search for certain mistakes needs. No decision rests on it."""
    actions = {each.name.partition(".")[2]: each for each in offered}
    return {
        "actions": {short: each.stub for short, each in actions.items()},
        "areas": {short: each.area for short, each in actions.items() if each.area},
        "effects": [short for short, each in actions.items() if each.effect != "read"],
        "parameters": {short: _parameters(each.arguments) for short, each in actions.items()},
        "unlisted": sorted(unlisted(each.name) for each in others),
    }


def _parameters(arguments: Arguments) -> list[Any]:
    names = [name if name == spelling else [name, spelling] for name, spelling in arguments.spellings.items()]
    return [names, arguments.schema.get("required", []), arguments.positional, arguments.open_ended]


def real_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))
