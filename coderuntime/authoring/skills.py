"""Skills: a folder of Python modules that every session may import. The host reads them and runs none."""

import ast
import os
import sys
import threading
import tokenize
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from coderuntime.authoring.capability import Capability
from coderuntime.authoring.names import python_name
from coderuntime.core import logs
from coderuntime.core.errors import ConfigError
from coderuntime.text import visible

NAME = "<skills>"
"""Among a runtime's capabilities. No snippet can spell it, and no other capability can have it."""
MOST_BYTES = 2 << 20
_TITLE = 'Skills are modules to import. help("name") shows the functions of one.'
_SUMMARY_CHARS = 120


class Stamps(NamedTuple):
    """What changes when a skill is added, removed or edited."""

    files: dict[Path, tuple[int, int, int]]
    links: set[Path]
    """Where its links lead. Whoever can write there can add a skill, even if none is there."""


class SkillFolder:
    """`current` is what it held when it was last sound. `imports` are the runtime's."""

    def __init__(self, path: str | os.PathLike[str], imports: Collection[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._taken = {"caps", *sys.stdlib_module_names, *(name.partition(".")[0] for name in imports)}
        self._stamps, self._lock = _stamps(self._path), threading.Lock()
        self.current = Skills(self._path, self._stamps, self._taken)

    def if_changed(self, take_up: Callable[["Skills"], None]) -> None:
        """A bad edit must not stop an application that is running, so it is only logged."""
        with self._lock:
            try:
                if (now := _stamps(self._path)) != self._stamps:
                    self._stamps = now
                    self.current = Skills(self._path, now, self._taken)
                    take_up(self.current)
            except ConfigError as error:
                logs.logger().warning(f"the skills stay as they were: {error}")


class Skills(Capability):
    """A capability with no actions, so that skills are protected, logged and reloaded as capabilities are.

    Its `description` lists them.
    """

    def __init__(self, folder: Path, stamps: Stamps, taken: Collection[str]) -> None:
        super().__init__("skills")
        self.name = NAME
        self.sources = [folder, *sorted(stamps.links)]
        if sum(size for size, _, _ in stamps.files.values()) > MOST_BYTES:
            raise ConfigError(
                f"The skills in {folder} take more than {MOST_BYTES >> 20} MB, and each session's log "
                "keeps them. Make the large ones a package, and name that in imports."
            )
        modules, lines = {}, []
        for path in stamps.files:
            parts = path.relative_to(folder).with_suffix("").parts
            _check_name(path, parts, taken)
            text, summary = _read(path)
            modules[f"{'/'.join(parts)}.py"] = text
            name = parts[:-1] if parts[-1] == "__init__" else parts
            in_package = len(name) > 1 and folder / parts[0] / "__init__.py" in stamps.files
            if name and not in_package and not any(part.startswith("_") for part in name):
                lines.append(f"{'.'.join(name)}: {summary}".removesuffix(": "))
        self.modules = modules
        self.description = "\n".join([_TITLE, *lines]) if lines else ""


def _check_name(path: Path, parts: tuple[str, ...], taken: Collection[str]) -> None:
    for part in parts:
        if not part.isidentifier() or python_name(part, "skill") == f"{part}_":
            raise ConfigError(
                f"The skill {path} can't be imported under the name {part!r}. "
                f"Rename it, as in {python_name(part, 'skill')!r}."
            )
    if parts[0] in taken:
        raise ConfigError(f"The skill {path} has the name of the module {parts[0]}. Rename it.")


def _stamps(folder: Path) -> Stamps:
    try:
        entries = list(_entries(str(folder), set()))
        files = [each for each in entries if each.name.endswith(".py") and each.is_file()]
        return Stamps(
            {Path(each.path): _stamp(each.stat()) for each in files},
            {Path(os.path.realpath(each)) for each in entries if each.is_symlink()},
        )
    except OSError as error:
        raise ConfigError(
            f"Can't read the skills in {folder}: {error.strerror} ({error.filename})."
        ) from None


def _stamp(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_size, facts.st_ctime_ns, facts.st_ino


def _entries(folder: str, above: set[str]) -> Iterator[os.DirEntry[str]]:
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        yield entry
        if entry.is_dir():
            yield from _entries(entry.path, above | {real})


def _read(path: Path) -> tuple[str, str]:
    """Its source, and the first line of its docstring."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
        about = ast.get_docstring(ast.parse(text)) or ""
    except OSError as error:
        raise ConfigError(f"Can't read the skill {path}: {error.strerror}.") from None
    except SyntaxError as error:
        where = f"Line {error.lineno} of the skill" if error.lineno else "The skill"
        fix = "Correct it." if error.lineno else "Save it as UTF-8."
        raise ConfigError(f"{where} {path} is not Python: {error.msg}. {fix}") from None
    except ValueError as error:
        raise ConfigError(f"The skill {path} is not text: {error}. Save it as UTF-8.") from None
    return text, visible(about.strip().partition("\n")[0][:_SUMMARY_CHARS])
