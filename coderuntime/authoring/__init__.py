"""What authors use: typed functions and tool lists in, checked actions and text for the model out."""

from coderuntime.authoring.capability import Capability
from coderuntime.core.binding.action import Action

__all__ = ["Action", "Capability"]
