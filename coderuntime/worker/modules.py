"""What the fork server loads before any fork, and which packages a worker may load later."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import FileFinder

from coderuntime.core.isolation import grants
from coderuntime.worker import allowlist, distributions, files, linking, machine, packages, timezones
from coderuntime.worker.routing import router

# These link to shared libraries outside the standard library, which a confined worker can't open.
_NATIVE = ("_bz2", "_decimal", "_lzma", "_sqlite3", "_zstd", "binascii", "hashlib", "pyexpat", "zlib")
# An import after the fork costs each session milliseconds.
COMMON = (
    "asyncio", "collections", "csv", "dataclasses", "datetime", "decimal", "itertools", "json", "math",
    "pathlib", "random", "re", "string", "textwrap", "typing",
    "base64", "bisect", "functools", "glob", "heapq", "io", "operator", "os", "sys", "time",
)  # fmt: skip
# Imported from inside functions or from C, so importing the allowed modules does not bring them in.
_INDIRECT = (
    "_strptime", "_threading_local", "_pylong", "_pydecimal", "_elementtree", "_suggestions", "_colorize",
    "importlib.resources", "importlib.readers", "importlib.resources._adapters", "pkgutil", "pydoc", "tzdata",
    "_ast_unparse", "importlib.metadata", "email.parser",
)  # fmt: skip
_NEVER_WALKED = frozenset(
    {"__main__", "_pyinstaller", "conftest", "distutils", "f2py", "setup", "sphinxext", "test", "tests"}
)
# Where nothing can be loaded after the fork.
_WEB = (
    "http.cookiejar", "urllib.request", "requests", "httpx", "idna.uts46data", "charset_normalizer.md",
    "urllib3.util.ssltransport",
)  # fmt: skip


def preload(imports: Sequence[str], layers: Collection[str]) -> frozenset[str]:
    """Load modules while files can still be opened. Gives the top-level ones that a worker may read.

    Packages are only imported: one that has started its threads would hang in a fork.
    """
    everything = "seccomp" in layers and "landlock" not in layers  # No file can be opened afterwards.
    os.environ["PYTHONTZPATH"] = os.environ["TZDIR"] = timezones.folder()
    timezones.known()
    if "zoneinfo" in sys.modules:
        sys.modules["zoneinfo"].reset_tzpath()
    files.install()
    sys.modules["httpx._main"] = None  # type: ignore[assignment]  # Its command line would load rich and click.
    _keep_uname()
    _load_present([*_NATIVE, *COMMON, "coderuntime.core.wire.tables"])
    names, before = needed(imports, everything), set(sys.modules)
    packages.start(names, not everything)
    if imports:
        machine.size_pools()
    for name in imports:
        import_module(name)
    _load_present(name for name in packages.EARLY if name.partition(".")[0] in names)
    named = roots(imports) | companions(imports)
    _load_present(each for name in sorted(named) for each in packages.LAZY.get(name, ()))
    wanted = names | {name for name in sys.modules.keys() - before if _is_installed_package(name)}
    readable = grants.readable(wanted)
    if everything:
        usable = names - (allowlist.NEED_NATIVE - {"pyarrow"})  # pandas keeps its strings in that one.
        _load_present([*allowlist.SINGLE, *_INDIRECT, *_WEB])
        _load_trees({*allowlist.STANDARD, *usable, *packages.plugins()})
        router.hold(packages.data_files(usable))
        router.hold(each for folder in readable if os.path.isfile(each := f"{folder}/METADATA"))
    elif imports and "landlock" in layers:
        linking.load_for(set(readable) - {*grants.readable(frozenset()), *grants.FONTS})
    distributions.install(readable)
    packages.adjust()
    _freeze_listings()
    return wanted


def hide_unreadable(wanted: frozenset[str]) -> None:
    """Make installed modules that a worker can't read look absent, as a package's optional import expects."""
    granted = grants.readable(wanted)
    for entry in sys.path:
        if isinstance(finder := sys.path_importer_cache.get(entry), FileFinder) and entry not in granted:
            inside = [os.path.relpath(path, entry) for path in granted if path.startswith(f"{entry}/")]
            vars(finder)["_path_cache"] &= {path.partition("/")[0] for path in inside}


def reseed(seed: bytes) -> None:
    """Give this session's numpy its own random numbers."""
    if generator := sys.modules.get("numpy.random"):
        generator.seed(list(seed))


def roots(imports: Sequence[str]) -> frozenset[str]:
    """The top-level modules that `imports` lets a snippet import."""
    names = {name.partition(".")[0] for name in imports}
    return frozenset(names.union(*(packages.IMPLIED.get(name, ()) for name in names)))


def companions(imports: Sequence[str]) -> frozenset[str]:
    """Those that it lets a snippet import from the level that has "libraries"."""
    return frozenset(each for name in roots(imports) for each in packages.COMPANIONS.get(name, ()))


def needed(imports: Sequence[str], sparing: bool = False) -> frozenset[str]:
    """Both, and the installed packages that they can make use of."""
    named = roots(imports) | companions(imports)
    names = sorted(named)
    for name in names:  # It grows.
        skipped = packages.LARGE if sparing or name not in named else frozenset()
        names += filter(grants.location, set(packages.OPTIONAL.get(name, ())).difference(skipped, names))
    return frozenset(names)


def _is_installed_package(name: str) -> bool:
    """As opposed to the application's own code, which may have secrets beside it."""
    path = "" if "." in name else getattr(sys.modules[name], "__file__", None) or ""
    return os.path.basename(path.rpartition(f"/{name}")[0]) in grants.PACKAGE_FOLDERS


def _load_present(names: Iterable[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with suppress(Exception):  # Absent from this build, platform or version.
                import_module(name)


def _load_trees(names: Iterable[str]) -> None:
    from pkgutil import iter_modules

    for name in sorted(names):
        _load_present([name])
        found = iter_modules(getattr(sys.modules.get(name), "__path__", ()))
        _load_trees(f"{name}.{each.name}" for each in found if each.name not in _NEVER_WALKED)


def _keep_uname() -> None:
    """`platform` needs what a worker may not ask the kernel. It has no need of the host's name."""
    system, _, *rest = os.uname()
    answer = os.uname_result((system, "sandbox", *rest))
    vars(os)["uname"] = lambda: answer
    if platform := sys.modules.get("platform"):
        vars(platform)["_uname_cache"] = None


def _freeze_listings() -> None:
    """A worker may not list the folders of sys.path, so keep today's listings even if a folder changes."""
    grants.location("a module that is nowhere")
    for entry in sys.path:
        if isinstance(finder := sys.path_importer_cache.get(entry), FileFinder):
            vars(finder)["_fill_cache"] = lambda: None
