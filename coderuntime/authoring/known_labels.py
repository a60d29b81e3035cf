"""A policy for a prompt that is written before its session opens. No decision rests on this."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from coderuntime.core.policy import Policy
from coderuntime.core.policy.labels import contradicts
from coderuntime.core.policy.layer import Layer
from coderuntime.core.policy.rules import Rule


def given_labels(policy: Policy, labels: Mapping[str, str]) -> Policy:
    """Without the conditions that these labels meet, and the rules that they fail. Others may yet come."""
    if not any(name in labels for layer in policy._layers for name in layer.label_names):
        return policy
    return Policy._of((Layer(_rules(layer, labels)) for layer in policy._layers), policy.sources)


def _rules(layer: Layer, labels: Mapping[str, str]) -> Iterator[Rule]:
    for rule in layer.rules:
        if not contradicts(labels, rule):
            yield replace(rule, labels={k: v for k, v in rule.labels.items() if k not in labels})
