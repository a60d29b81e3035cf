"""A rule as it stands for a session with certain labels."""

from collections.abc import Mapping
from dataclasses import replace

from coderuntime.core.policy.resources import Resources
from coderuntime.core.policy.rules import Rule
from coderuntime.core.policy.templates import Filled

_ANY = Resources(["**"])


def contradicts(labels: Mapping[str, str], rule: Rule) -> bool:
    return any(labels[name] not in values for name, values in rule.labels.items() if name in labels)


def for_labels(rule: Rule, labels: Mapping[str, str]) -> Rule | None:
    """None if it does not apply. A missing label fails an allow, and matches a deny or an ask."""
    if not (needed := rule.label_names):
        return rule
    missing = needed - labels.keys()
    if missing and rule.decision == "allow":
        return None
    if contradicts(labels, rule):
        return None

    def filled(resources: Resources | None, in_doubt: Resources | None) -> Resources | None:
        if resources is None or not resources.labels:
            return resources
        return in_doubt if resources.labels & missing else Filled(resources, labels)

    return replace(
        rule,
        labels={},
        resources=filled(rule.resources, _ANY),
        except_resources=filled(rule.except_resources, None),
        after={t: replace(each, resources=filled(each.resources, _ANY)) for t, each in rule.after.items()},
        missing_labels=tuple(sorted(missing)),
    )
