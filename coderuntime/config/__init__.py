"""`coderuntime.toml` in layers, and the Runtime that they describe."""

from coderuntime.config.layers import load_settings
from coderuntime.config.settings import Settings

__all__ = ["Settings", "load_settings"]
