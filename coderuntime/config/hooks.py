"""Hooks from `FILE.py:NAME` or `module:NAME`."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from coderuntime.api.options import as_hooks
from coderuntime.authoring.loading import cause_of, locate, pick
from coderuntime.core.errors import ConfigError
from coderuntime.core.gate.hooks import Hook


def load_hooks(specs: Iterable[str]) -> tuple[list[Hook], list[Path]]:
    """The hooks in order, and the files that were executed for them. Hooks of one file share its module."""
    hooks: list[Hook] = []
    sources: list[Path] = []
    modules: dict[str, ModuleType] = {}
    for spec in specs:
        place, _, name = spec.rpartition(":")
        try:
            if not (place and name) or spec.endswith(".py"):
                raise ConfigError("name a function, a Hook or a list of them as FILE.py:NAME or module:NAME.")
            if place not in modules:
                modules[place], _, files = locate(spec)
                sources += files
            (found,) = pick(modules[place], name)
            several = found if isinstance(found, (list, tuple)) else [found]
            if not several or not all(isinstance(each, Hook) or callable(each) for each in several):
                raise ConfigError(f"expected a function, a Hook or a list of them, and got {found!r:.80}.")
            hooks += as_hooks(several)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"Can't load the hook {spec}: {cause_of(error, spec)}") from error
    return hooks, sources
