"""Capabilities from a file, a module or an entry point. Only what is asked for by name is ever imported."""

import importlib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from coderuntime.authoring.capability import Capability
from coderuntime.authoring.names import refuse_unknown, suggest
from coderuntime.authoring.scripts import run_file
from coderuntime.core.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "coderuntime.capabilities"


def load(
    spec: str | os.PathLike[str], *, root: Path | None = None, settings: Mapping[str, Any] | None = None
) -> list[Capability]:
    """What `file.py`, `file.py:name`, `module:name` or an entry point's name stands for.

    A file is executed afresh each time, along with the modules beside it that it imports. A class or
    factory is called with `settings` as keywords, and with `root` if it takes one.
    """
    spec = os.fspath(spec)
    try:
        module, attribute, sources = locate(spec)
        made = [each for found in pick(module, attribute) for each in _make(found, root, settings or {})]
        _configure([each for each, called in made if not called], settings or {})
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Can't load {spec}: {cause_of(error, spec)}") from error
    for capability, _ in made:
        capability.sources += [path for path in sources if path not in capability.sources]
    return [capability for capability, _ in made]


def installed() -> list["EntryPoint"]:
    """The entry points that could be loaded, none of them imported."""
    from importlib.metadata import entry_points

    unique = {(each.name, each.value): each for each in entry_points(group=GROUP)}
    return [unique[key] for key in sorted(unique)]


def locate(spec: str) -> tuple[ModuleType, str, list[Path]]:
    place, _, attribute = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    if place.endswith(".py"):
        module, sources = run_file(Path(place).expanduser())
        return module, attribute, sources
    if not place:
        place, attribute = _entry_point(spec)
    module = importlib.import_module(place)
    file = getattr(module, "__file__", None)
    # A package's handlers may import its other modules at any time, so all of it is protected.
    package = importlib.import_module(place.partition(".")[0])
    folders = [Path(folder).resolve() for folder in getattr(package, "__path__", ())]
    return module, attribute, [*([Path(file).resolve()] if file else []), *folders]


def _entry_point(name: str) -> tuple[str, str]:
    every = installed()
    found = [each for each in every if each.name == name]
    if not found:
        raise ConfigError(
            "no installed capability has that name, and it is neither a .py file nor module:name."
            + suggest(name, [each.name for each in every])
        )
    if len(found) > 1:
        raise ConfigError(f"several packages offer that name. Pick one: {', '.join(e.value for e in found)}.")
    return found[0].module, found[0].attr or ""


def pick(module: ModuleType, attribute: str) -> list[Any]:
    if attribute:
        found: Any = module
        for step in attribute.split("."):
            if not hasattr(found, step):
                public = [name for name in dir(found) if not name.startswith("_")]
                raise ConfigError(f"it has no {step!r}.{suggest(step, public)}")
            found = getattr(found, step)
        return [found]
    values = list(
        {id(each): each for name, each in vars(module).items() if not name.startswith("_")}.values()
    )
    if instances := [each for each in values if isinstance(each, Capability)]:
        return instances
    classes = [
        each
        for each in values
        if inspect.isclass(each) and each.__module__ == module.__name__ and issubclass(each, Capability)
    ]
    if len(classes) != 1:
        raise ConfigError(
            "it defines no Capability at its top level. Add one, or name a class or factory as FILE.py:NAME."
        )
    return classes


def _make(found: Any, root: Path | None, settings: Mapping[str, Any]) -> list[tuple[Capability, bool]]:
    """Each capability, and whether it came from a call that took the settings."""
    called = callable(found) and not isinstance(found, Capability)
    if called:
        found = found(**_keywords(found, root, settings))
    several = found if isinstance(found, (list, tuple)) else [found]
    if not several or not all(isinstance(each, Capability) for each in several):
        raise ConfigError(f"expected a Capability, or a list of them, and got {type(found).__name__}.")
    return [(each, called) for each in several]


def _keywords(factory: Any, root: Path | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    named = {
        each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    keywords = {**({"root": root} if root is not None and "root" in named else {}), **settings}
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        refuse_unknown(settings, named, "it has no setting {}")
    for name, each in named.items():
        if each.default is each.empty and name not in keywords:
            raise ConfigError(
                "it needs a folder to work in. Give --root."
                if name == "root"
                else f"it needs the setting {name!r}."
            )
    return keywords


def _configure(capabilities: list[Capability], settings: Mapping[str, Any]) -> None:
    if capabilities:
        refuse_unknown(settings, {key for x in capabilities for key in x.settings}, "it has no setting {}")
    for each in capabilities:
        each.settings.update({key: value for key, value in settings.items() if key in each.settings})


def cause_of(error: BaseException, spec: str) -> str:
    """The error in one line, with the line of the author's file that led to it."""
    import traceback

    if isinstance(error, SyntaxError):
        return f"{Path(error.filename or spec).name}, line {error.lineno}: SyntaxError: {error.msg}."
    name = Path(spec.partition(".py")[0]).name + ".py"
    lines = [
        frame.lineno
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).name == name
    ]
    where = f"line {lines[-1]}: " if lines and ".py" in spec else ""
    return where + (str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}")
