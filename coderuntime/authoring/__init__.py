"""What authors use: typed functions and tool lists in, checked actions and text for the model out."""

from coderuntime.authoring.action import Action
from coderuntime.authoring.capability import Capability

__all__ = ["Action", "Capability"]
