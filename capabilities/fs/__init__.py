"""`caps.fs`: the files under one folder."""

from coderuntime.capabilities.fs.files import Files

__all__ = ["Files"]
