"""Rules in, decision out. Nothing here does I/O but `Policy.load`."""

from coderuntime.core.policy.ledger import UNSTARTED, Check, Decision, Ledger, Usage
from coderuntime.core.policy.policy import Policy
from coderuntime.core.policy.resources import Need

__all__ = ["UNSTARTED", "Check", "Decision", "Ledger", "Need", "Policy", "Usage"]
