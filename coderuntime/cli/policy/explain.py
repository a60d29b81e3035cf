"""`policy explain`: the decision on one call, and what each rule made of it."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from coderuntime.authoring.advice import explained, source_text
from coderuntime.cli.options import AsJson, Settings, split_pair
from coderuntime.cli.policy.catalog import catalog, rules_of
from coderuntime.cli.snippet import parse_value
from coderuntime.cli.terminal import print_json, say
from coderuntime.core.errors import ConfigError, InvalidCall
from coderuntime.core.policy import CountedCall, Ledger, Need
from coderuntime.core.policy.account import Account
from coderuntime.core.policy.labels import for_labels
from coderuntime.core.policy.layer import Layer, same_capability
from coderuntime.core.policy.ledger import triggers
from coderuntime.core.policy.quotas import CALLS, ONE, amount_of
from coderuntime.core.policy.refusals import limit_text
from coderuntime.core.policy.rules import EFFECTS, Rule, some
from coderuntime.core.policy.vouching import Vouched, items
from coderuntime.core.spelling import unknown
from coderuntime.stores.opening import private_paths
from coderuntime.text import visible

if TYPE_CHECKING:
    from coderuntime.authoring.action import Action
    from coderuntime.authoring.context import Context

Earlier = Sequence[CountedCall]


def explain(
    settings: Settings,
    call: Annotated[str, typer.Argument(metavar="CALL", help="The action, as in fs.write.")],
    resource: Annotated[str | None, typer.Argument(metavar="RESOURCE", help="A path, URL or name.")] = None,
    arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument: JSON or text.")
    ] = None,
    after: Annotated[
        list[str] | None, typer.Option(metavar="CALL[:RESOURCE]", help="A call that succeeded earlier.")
    ] = None,
    vouch: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE=VALUE", help="A value that came from user, or from ACTION:KEY."),
    ] = None,
    used: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=NUMBER", help="What is spent already: calls, or the sum of an argument."),
    ] = None,
    effect: Annotated[str | None, typer.Option(help="The effect of an action that is not loaded.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what the policy decides on a call, and why. Nothing is run."""
    if effect not in (None, *EFFECTS):
        raise ConfigError(unknown("effect", effect, EFFECTS))
    if resource is None and ":" in call:
        call, _, resource = call.partition(":")
    call = call.removeprefix("caps.")
    policy = settings.policy()
    pairs = [text.removeprefix("caps.").partition(":") for text in after or ()]
    actions = catalog(settings, [call, *(name for name, _, _ in pairs)])
    if action := actions.get(call):
        effect = action.effect
    elif siblings := [name for name in actions if same_capability(name, call)]:
        if not any(call in actions[name].operations for name in siblings):
            raise ConfigError(unknown("action", call, siblings))
    elif effect is None:
        say(f"{call} is not loaded, so its effect is taken to be external. See --capability and --effect.")
    effect = effect or "external"

    args = {name: parse_value(text) for name, text in (split_pair(each, "--arg") for each in arg or ())}
    if action:
        properties = action.schema.get("properties", {}).items()
        args = {
            name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each
        } | args
    needs = _needs(call, resource, actions, settings.root)
    earlier = [_succeeded(name, target or None, actions, settings.root) for name, _, target in pairs]
    labels = settings.labels
    ledger, asked = policy.ledger(labels), CountedCall(call, effect, args, needs)
    for source, text in (split_pair(each, "--vouch") for each in vouch or ()):
        ledger.vouched.add({source: ledger.vouched.digests(items(parse_value(text)))})
    for each in earlier:
        ledger.reserve(each, each.own_checks(), force=True)
        ledger.apply(each)
    _suppose_spent(ledger, asked, dict(split_pair(each, "--used") for each in used or ()))
    decision = ledger.decide(call, effect, args, needs)
    if decision.verdict != "deny":
        decision = ledger.reserve(asked, asked.own_checks(), keep=False) or decision
    verdict, decider, reason = decision.verdict, decision.rule, explained(decision)
    if protection := _protection(needs, settings):
        verdict, decider, reason = "deny", None, protection
    notes = [
        {
            "id": rule.id,
            "decision": rule.decision,
            "why_not": _why_not(rule, asked, earlier, labels, ledger.vouched),
            **({"limits": [limit_text(rule, each) for each in rule.quota.limits]} if rule.quota else {}),
        }
        for rules in rules_of(policy)
        for rule in rules
        if any(map(rule.names, (call, *(need[0] for need in needs))))
    ]

    if as_json:
        about = {"call": call, "resource": needs[0][1], "effect": effect}
        print_json(about | {"decision": verdict, "rule": decider, "reason": reason, "rules": notes})
        return
    lines = [f"{verdict}: {call}" + (f" on {needs[0][1]}" if needs[0][1] is not None else "")]
    if verdict != "deny":
        lines.append(f'The rule "{decider}" decides. {reason}'.strip())
    else:
        lines.append(reason[0].upper() + reason[1:] if reason.startswith(("no ", "the ")) else reason)
    lines += [f'  {note["decision"]:<6}"{note["id"]}": {_said(note)}' for note in notes]
    print("\n".join(visible(line, one_line=True) for line in lines))


def _said(note: Mapping[str, Any]) -> str:
    return note["why_not"] or ", ".join(["matches", *note.get("limits", ())])


def _suppose_spent(ledger: Ledger, call: CountedCall, used: Mapping[str, str]) -> None:
    """Put that much in each count that the call would draw on."""
    amounts = {
        CALLS if name == "calls" else name: amount_of(parse_value(text)) for name, text in used.items()
    }
    if None in amounts.values():
        raise ConfigError("--used takes a number, zero or more, as in --used amount=450 or --used calls=3.")
    for charge, _ in ledger.charges(call, call.own_checks()):
        if charge.rule.quota is None and CALLS in amounts:
            charge.account.used[charge.rule] = (amounts[CALLS] or 0) // ONE
        counts = ledger.shared if charge.is_shared else charge.account.counts
        draws = [
            each._replace(amount=amounts.get(name) or 0) for name, each in charge.draws(call.args).items()
        ]
        counts.take(draws, "earlier", None, force=True)


def _succeeded(
    call: str, resource: str | None, actions: Mapping[str, "Action"], root: Path | None
) -> CountedCall:
    action, needs = actions.get(call), _needs(call, resource, actions, root)
    names_only = action is not None and action.names_only
    return CountedCall(
        call, action.effect if action else None, {}, needs, names_only, went_ahead=True, status="ok"
    )


def _needs(call: str, resource: str | None, actions: Mapping[str, "Action"], root: Path | None) -> list[Need]:
    action = actions.get(call)
    operations = list(action.operations) if action and resource is not None else []
    if resource is not None and any(each.startswith("fs.") for each in (call, *operations)):
        folder = call in ("fs.list", "fs.glob", "fs.search") or resource.endswith("/")
        if root:
            resource = os.path.relpath(os.path.realpath(root / resource), os.path.realpath(root))
        resource = os.path.normpath(resource) + "/" * (folder and operations == ["fs.read"])
    elif resource is not None and action is not None:
        resource = _resolved(action, resource)
    return [(operation, resource) for operation in operations or [call]]


def _resolved(action: "Action", resource: str) -> str:
    """A URL or a command as the built-in capability would hand it to the policy."""
    args: dict[str, Any]
    try:
        if action.name == "shell.run" and action.parameters[:2] == ("argv", "cwd"):
            args = {"argv": shlex.split(resource), "cwd": ".", "env": None}
        elif action.name.startswith("http.") and action.parameters[:2] == ("url", "params"):
            args = {"url": resource, "params": None}
        else:
            return resource
        if action.resolve is None:
            return resource
        return action.resolve(args, cast("Context", None))[0].name
    except (InvalidCall, ValueError) as error:
        raise ConfigError(f"{action.name} would be an invalid call: {error}") from None


def _protection(needs: Sequence[Need], settings: Settings) -> str | None:
    """Why caps.fs would refuse the path whatever the policy says."""
    for operation, resource, *_ in needs:
        if resource is None or not operation.startswith("fs."):
            continue
        parts = Path(resource).parts
        if parts[:1] in (("..",), ("/",)):
            return f"{resource} is outside the root, which no rule can allow."
        guarded = [
            *private_paths(settings.store()),
            *settings.hidden(),
            *(settings.protected() if operation != "fs.read" else ()),
        ]
        path = settings.root and settings.root.resolve() / resource
        if ".git" in parts or (path and any(path.is_relative_to(each.resolve()) for each in guarded)):
            return f"{resource} is protected, whatever the policy says."
    return None


def _why_not(
    written: Rule, asked: CountedCall, earlier: Earlier, labels: Mapping[str, str], vouched: Vouched
) -> str | None:
    call, effect, args, needs = asked.name, asked.effect, asked.args, asked.needs
    if (rule := for_labels(written, labels)) is None:
        if missing := sorted(written.label_names - labels.keys()):
            return f"needs the label {some(missing)} (see --label)"
        return "only for " + " and ".join(f"{k} = {' or '.join(v)}" for k, v in written.labels.items())
    if rule.effects and effect not in rule.effects:
        return f"only for the effect {' or '.join(rule.effects)}, and this is {effect}"
    named = [need for need in needs if rule.names(call) or rule.names(need[0])]
    try:
        broadly = rule.decision != "allow"
        if rule.resources and not any(rule.resources.matches(need, broadly) for need in named):
            return f"only for {some(rule.resources.patterns)}"
        if rule.except_resources and not any(rule.covers(need, broadly) for need in named):
            return f"not for {some(rule.except_resources.patterns)}"
    except ValueError:
        return "the resource is malformed"
    if rule.after and not any(triggers(rule, each) for each in earlier):
        return f"only after {some(rule.after)} (see --after)"
    if not rule.accepts(args, vouched):
        for name, condition in rule.args.items():
            if name not in args and rule.decision == "allow":
                return f"needs the argument {name} (see --arg)"
            if name in args and not condition.holds(args[name]):
                return f"only where {name} fits {condition.schema}"
        for name, sources in rule.vouched.items():
            if not vouched.holds(sources, args.get(name)):
                return f"only if {name} comes from {' or '.join(map(source_text, sources))} (see --vouch)"
    return Account(Layer([rule]), labels, vouched).doubt(rule, args)
