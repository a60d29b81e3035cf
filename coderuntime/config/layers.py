"""Reading the layers: defaults, user, project, profile, environment, flags."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coderuntime.config import trust
from coderuntime.config.schema import OPTIONS, Key, checked, file_of, flatten, from_text, is_file_spec, option
from coderuntime.config.settings import Setting, Settings, env_files_of
from coderuntime.core.errors import ConfigError
from coderuntime.core.spelling import unknown
from coderuntime.core.text import read_text
from coderuntime.core.tomlfile import parse_toml

_PREFIX = "CODERUNTIME_"
_VARIABLES = {_PREFIX + "_".join(key).upper(): key for key in OPTIONS}
_VARIABLES |= {_PREFIX + "MODEL": ("model", "name"), _PREFIX + "BASE_URL": ("model", "base_url")}
_CHECKED_PREFIXES = tuple(f"{_PREFIX}{table}_" for table in ("MODEL", "LIMITS", "POLICY"))


@dataclass(frozen=True, slots=True)
class ConfigFile:
    path: Path
    text: str
    entries: tuple[Setting, ...]
    profiles: Mapping[str, tuple[Setting, ...]]

    @property
    def everything(self) -> list[Setting]:
        return [*self.entries, *(entry for entries in self.profiles.values() for entry in entries)]

    @property
    def named_files(self) -> list[str]:
        """The policies, code, server lists and their env files that it would load."""
        found: list[str] = []
        for entry in self.everything:
            if option(entry.key).kind == "specs":
                found += map(file_of, entry.value)
            elif option(entry.key).kind == "paths":
                found += entry.value
            elif entry.key[::2] == ("openapi", "spec"):
                found.append(entry.value)
        servers = [path for entry in self.everything if entry.key == ("mcp_config",) for path in entry.value]
        return [*filter(is_file_spec, found), *map(str, env_files_of(servers))]

    @property
    def fingerprint(self) -> str:
        return trust.fingerprint(self.text, self.named_files)


def load_settings(
    flags: Iterable[tuple[Key, Any]] = (),
    *,
    profile: str | None = None,
    config: Path | None = None,
    folder: Path | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Merge the layers. `config` stands in for the project file, and is trusted because it was named."""
    folder = (folder or Path.cwd()).absolute()
    home = trust.user_folder(environ)
    user, project = home / trust.FILE_NAME, folder / (config or trust.FILE_NAME)

    files: list[tuple[ConfigFile, bool]] = []
    changed = False
    if os.path.exists(user):
        files.append((read_config(user, "user"), True))
    if project != user and (config or os.path.isfile(project)):
        file = read_config(project, "project")
        known = trust.trusted_fingerprint(project, home)
        trusted = bool(config) or (known is not None and known == file.fingerprint)
        changed = known is not None and not trusted
        files.append((file, trusted))

    layers = [(file.entries, trusted) for file, trusted in files]
    if profile := profile or environ.get(_PREFIX + "PROFILE"):
        names = {name for file, _ in files for name in file.profiles}
        if profile not in names:
            raise ConfigError(f"The configuration has an {unknown('profile', profile, names)}")
        layers += [(file.profiles.get(profile, ()), trusted) for file, trusted in files]
    layers.append((_from_environment(environ, folder), True))

    entries = [
        Setting(key, each.default, "default") for key, each in OPTIONS.items() if each.default is not None
    ]
    for layer, trusted in layers:
        for entry in layer:
            entries.append(entry if trusted else _untrusted(entry, entries))
    sources = (*(file.path for file, _ in files), folder / trust.FILE_NAME)
    return Settings(tuple(entries), folder, home, sources, changed).with_flags(flags)


def read_config(path: Path, layer: str) -> ConfigFile:
    text = read_text(path)
    data = parse_toml(text, str(path))
    profiles = data.pop("profiles", {})

    def entries(table: object, name: str, where: str) -> tuple[Setting, ...]:
        try:
            if not isinstance(table, dict):
                raise ConfigError("a profile is a table, as in [profiles.local.model].")
            return tuple(
                Setting(key, checked(key, value, path.parent), name, str(path))
                for key, value in flatten(table)
            )
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None

    if not isinstance(profiles, dict):
        raise ConfigError(f"{path}: profiles is a table, as in [profiles.local.model].")
    by_name = {
        name: entries(each, f"profile {name}", f"{path}, profile {name}") for name, each in profiles.items()
    }
    return ConfigFile(path, text, entries(data, layer, str(path)), by_name)


def _untrusted(entry: Setting, earlier: list[Setting]) -> Setting:
    """What is left of an entry from a project file that nobody has vouched for."""
    may = option(entry.key).untrusted
    if may == "lower":
        standing = [each.value for each in earlier if each.key == entry.key and each.use == "all"]
        may = "set" if entry.value <= (standing[-1] if standing else math.inf) else "nothing"
    if entry.key == ("capabilities", "fs", "staged") and entry.value is True:
        may = "set"
    return entry if may == "set" else replace(entry, use="restrict" if may == "restrict" else "none")


def _from_environment(environ: Mapping[str, str], folder: Path) -> tuple[Setting, ...]:
    entries = []
    for name in sorted(name for name in environ if name.startswith(_PREFIX) and environ[name]):
        if name in _VARIABLES:
            key = _VARIABLES[name]
            try:
                entries.append(
                    Setting(key, checked(key, from_text(key, environ[name]), folder), "environment", name)
                )
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
        elif name.startswith(_CHECKED_PREFIXES):
            raise ConfigError(f"The environment has an {unknown('variable', name, _VARIABLES)}")
    return tuple(entries)
