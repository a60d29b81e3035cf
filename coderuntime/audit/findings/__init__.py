"""What needs a look in a set of sessions, the gravest first. These are leads for a reviewer, not verdicts."""

from coderuntime.audit.findings.finding import Finding, Place
from coderuntime.audit.findings.survey import Review, review

__all__ = ["Finding", "Place", "Review", "review"]
