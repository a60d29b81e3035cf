"""`importlib.metadata` for a worker, which can't list `sys.path`. It finds the packages that it can read."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from coderuntime.worker import levels

FOLDERS = (".dist-info", ".egg-info")


def install(readable: Iterable[str]) -> None:
    folders = [path for path in readable if path.endswith(FOLDERS)]
    search = PathFinder.find_distributions

    def find(context: Any = None) -> Iterable[Any]:
        if not levels.has("libraries"):
            return search(context)
        wanted, make = context and context.name, import_module("importlib.metadata").PathDistribution
        return (make(Path(each)) for each in folders if not wanted or _name_of(each) == _plain(wanted))

    PathFinder.find_distributions = staticmethod(find)  # type: ignore[method-assign]


def _name_of(folder: str) -> str:
    return _plain(os.path.basename(folder).rpartition(".")[0].partition("-")[0])


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
