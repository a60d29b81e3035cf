"""The installed files that Landlock lets a worker read: the standard library and the allowed packages."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec

# Of the standard library's folder, these hold other people's code or build settings.
_NOT_STANDARD = ("site-packages", "dist-packages", "sitecustomize", "config-", "test", "idlelib")
FONTS = ("/usr/share/fonts", "/usr/local/share/fonts", f"{sys.base_prefix}/fonts")  # The last is conda's.
PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_WEB = ("certifi", "chardet", "charset_normalizer", "httpx", "idna", "requests", "urllib3")


@cache
def readable(packages: frozenset[str]) -> tuple[str, ...]:
    """The files and folders of the standard library, of these top-level modules and of what they need."""
    folder = os.path.dirname(os.__file__)
    paths = {f"{folder}/{name}" for name in os.listdir(folder) if not name.startswith(_NOT_STANDARD)}
    paths.update(entry for entry in sys.path if entry.endswith("lib-dynload"))
    paths.update(location("tzdata"), _installed(packages), *web_packages().values())
    if packages & {"PIL", "matplotlib", "reportlab"}:
        paths.update(FONTS)
    if "pyarrow" in packages:  # It looks nowhere else.
        paths.add("/usr/share/zoneinfo")
    return tuple(sorted(path for path in paths if os.path.exists(path)))


@cache
def web_packages() -> dict[str, list[str]]:
    """The installed HTTP libraries, which every snippet may import. Their metadata would be slow to load."""
    found = {}
    for name in _WEB:
        match location(name):
            case [path] if os.path.basename(folder := os.path.dirname(path)) in PACKAGE_FOLDERS:
                found[name] = [path]
                if name.startswith("char"):  # Some releases keep compiled code beside them, under a hash.
                    found[name] += (f"{folder}/{each}" for each in os.listdir(folder) if "__mypyc." in each)
    return found


def location(name: str) -> list[str]:
    """The folders, or the one file, of a top-level module."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.has_location and spec.origin else []


def _installed(names: Iterable[str]) -> Iterator[str]:
    names = [name for name in names if name not in sys.stdlib_module_names]
    if not names:
        return
    from importlib import metadata

    waiting: list[str] = []
    providers = cache(metadata.packages_distributions)  # Slow: it reads every RECORD.
    for name in names:
        yield from location(name)
        if any(metadata.distributions(name=name)):
            waiting.append(name)
        elif location(name):
            waiting += providers().get(name, ())
    for name in waiting:  # It grows as requirements are found.
        if (distribution := next(iter(metadata.distributions(name=name)), None)) is None:
            continue
        record = distribution.read_text("RECORD") or ""
        tops = {re.split("[/,]", line.lstrip('"'))[0] for line in record.splitlines()}
        for top in tops - {"", ".", "..", "__pycache__"}:
            if not top.endswith(".pth"):
                yield str(distribution.locate_file(top))
        if not record:  # A system package, which lists no files.
            yield str(getattr(distribution, "_path", ""))
            for top in (distribution.read_text("top_level.txt") or name.replace("-", "_")).split():
                yield from location(top)
        always = (each for each in distribution.requires or () if not re.search(r"\bextra\s*==", each))
        waiting += {re.split(r"[^\w.-]", each)[0] for each in always} - {"", *waiting}
