"""Rules in, decision out. Nothing here does I/O but `Policy.load`, and a store's counters."""

from coderuntime.core.policy.account import Check
from coderuntime.core.policy.ledger import UNSTARTED, CountedCall, Decision, Ledger
from coderuntime.core.policy.policy import Policy
from coderuntime.core.policy.resources import Need

__all__ = ["UNSTARTED", "Check", "CountedCall", "Decision", "Ledger", "Need", "Policy"]
