"""Rules in, decision out. Nothing here does I/O but `Policy.load`."""

from coderuntime.policy.ledger import Decision, Ledger, Need
from coderuntime.policy.policy import Policy

__all__ = ["Decision", "Ledger", "Need", "Policy"]
