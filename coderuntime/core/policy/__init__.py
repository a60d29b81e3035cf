"""Rules in, decision out. Nothing here does I/O but `Policy.load`."""

from coderuntime.core.policy.ledger import Decision, Ledger, Need
from coderuntime.core.policy.policy import Policy

__all__ = ["Decision", "Ledger", "Need", "Policy"]
