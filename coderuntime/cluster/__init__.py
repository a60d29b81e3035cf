"""Runtimes on a Ray cluster, for more sessions than one machine holds."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError("RayPool needs Ray. Install coderuntime with its extra `ray`.", name="ray")

from coderuntime.cluster.pool import RayPool
from coderuntime.cluster.session import RaySession

__all__ = ["RayPool", "RaySession"]
