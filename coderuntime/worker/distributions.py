"""`importlib.metadata` for a worker, which can't list `sys.path`. It finds the packages that it can read."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.worker import levels

FOLDERS = (".dist-info", ".egg-info")


def install(readable: Iterable[str]) -> None:
    folders = [path for path in readable if path.endswith(FOLDERS)]
    search, web = PathFinder.find_distributions, _web_metadata(folders)

    def find(context: Any = None) -> Iterable[Any]:
        if not levels.has("libraries"):
            return search(context)
        return _matching(context and context.name, [*folders, *(web if levels.has("web") else ())], web)

    PathFinder.find_distributions = staticmethod(find)  # type: ignore[method-assign]


def _matching(wanted: str | None, folders: list[str], held: dict[str, bytes]) -> Iterator[Any]:
    for folder in folders:
        if not wanted or _name_of(folder) == _plain(wanted):
            found = import_module("importlib.metadata").PathDistribution(Path(folder))
            if folder in held:
                found.read_text = {"METADATA": held[folder].decode()}.get
            yield found


def _web_metadata(readable: list[str]) -> dict[str, bytes]:
    """That of the HTTP libraries, by folder. It is read now, since a worker may read only their code."""
    packages, found = grants.web_packages(), {}
    for site in {os.path.dirname(paths[0]) for paths in packages.values()}:
        for name in sorted(os.listdir(site)):
            if name.endswith(FOLDERS) and _name_of(name) in packages and f"{site}/{name}" not in readable:
                with suppress(OSError):
                    file = "METADATA" if name.endswith(".dist-info") else "PKG-INFO"
                    found[f"{site}/{name}"] = Path(site, name, file).read_bytes()
    return dict(sorted(found.items()))


def _name_of(folder: str) -> str:
    return _plain(os.path.basename(folder).rpartition(".")[0].partition("-")[0])


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
