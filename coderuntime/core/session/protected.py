"""The paths that no capability may touch, whatever the policy says."""

import os
import site
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from coderuntime.core.binding.context import Protected
from coderuntime.core.gate.menu import real_paths

StrPath = str | os.PathLike[str]


def protected_paths(hide: Iterable[StrPath], protect: Iterable[StrPath], *given: object) -> Protected:
    keys = [key for each in given for key in (each if isinstance(each, (list, tuple)) else [each])]
    key_files: list[Any] = [
        key for key in keys if isinstance(key, os.PathLike) or (isinstance(key, str) and os.path.isfile(key))
    ]
    return Protected(real_paths([*hide, *key_files]), (*_installation(), *real_paths(protect)))


@cache
def _installation() -> tuple[Path, ...]:
    """The interpreter, its libraries, its packages and this one: writing there would run code in the host."""
    package = Path(__file__).parents[2]
    ours = [package] if (package / "capabilities").is_dir() else [package, package.with_name("capabilities")]
    prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
    user = [site.USER_SITE] if site.ENABLE_USER_SITE and site.USER_SITE else []
    libraries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return real_paths([*prefixes, *ours, *user, *libraries])
