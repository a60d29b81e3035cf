"""What authors use: typed functions and tool lists in, checked actions and text for the model out."""

from coderuntime.capability.action import Action
from coderuntime.capability.capability import Capability

__all__ = ["Action", "Capability"]
