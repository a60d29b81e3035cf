"""Rules in, decision out. Nothing here does I/O but `Policy.load`."""

from coderuntime.core.policy.ledger import Check, Decision, Ledger, Usage
from coderuntime.core.policy.policy import Policy
from coderuntime.core.policy.resources import Need

__all__ = ["Check", "Decision", "Ledger", "Need", "Policy", "Usage"]
