"""The merged configuration, as plain data that can make a Runtime in any process."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from coderuntime.config.schema import Key, checked, dotted, file_of, is_file_spec, option
from coderuntime.config.trust import FILE_NAME
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import default_audit_dir
from coderuntime.core.journal.store import Store
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Policy
from coderuntime.stores.opening import open_store
from coderuntime.stores.url import DatabaseUrl, is_url

if TYPE_CHECKING:
    from coderuntime.api.runtime import Runtime
    from coderuntime.authoring import Capability


@dataclass(frozen=True, slots=True)
class Setting:
    """One value and where it came from. An untrusted file's may only restrict, or have no use at all."""

    key: Key
    value: Any
    layer: str
    source: str = ""
    use: Literal["all", "restrict", "none"] = "all"


@dataclass(frozen=True, slots=True)
class Settings:
    """Every layer's entries, lowest first. Picklable; calling it makes the Runtime."""

    entries: tuple[Setting, ...]
    folder: Path
    user_folder: Path
    sources: tuple[Path, ...] = ()
    trust_lapsed: bool = False
    argv: tuple[str, ...] = field(default=(), compare=False)
    """The command-line flags that give these settings again."""

    def with_flags(self, flags: Iterable[tuple[Key, Any]]) -> "Settings":
        """Add the top layer. A flag whose value is None was not given."""
        added = [
            Setting(key, checked(key, value, self.folder), "flags")
            for key, value in flags
            if value is not None
        ]
        return replace(self, entries=(*self.entries, *added))

    def with_model(self, **flags: Any) -> "Settings":
        return self.with_flags((("model", name), value) for name, value in flags.items())

    def get(self, *key: str) -> Any:
        """The highest layer's value or None; for a list, every layer's items."""
        values = [entry.value for entry in self.entries if entry.key == key and entry.use == "all"]
        if option(key).adds:
            return list(dict.fromkeys(item for items in values for item in items))
        return values[-1] if values else None

    def table(self, *above: str) -> dict[str, Any]:
        """The keys that are set in one table."""
        return {
            each.key[-1]: each.value for each in self.entries if each.key[:-1] == above and each.use == "all"
        }

    @property
    def model(self) -> dict[str, Any]:
        return self.table("model")

    @property
    def labels(self) -> dict[str, str]:
        return self.table("labels")

    @property
    def limits(self) -> Limits:
        return Limits(**self.table("limits"))

    @property
    def root(self) -> Path | None:
        return self._path("root")

    @property
    def staged(self) -> bool:
        return bool(self.get("capabilities", "fs", "staged"))

    @property
    def audit(self) -> Path | DatabaseUrl:
        """The folder of the logs, or their database."""
        chosen = self.get("audit")
        return DatabaseUrl.parse(self.with_password(chosen)) if is_url(chosen) else self.audit_folder

    @property
    def audit_folder(self) -> Path:
        """For files that belong with the logs. With a database, that is the default folder."""
        chosen = self.get("audit")
        return Path(chosen) if chosen and not is_url(chosen) else default_audit_dir()

    def store(self) -> Store:
        return open_store(self.audit, Secret.read(self.audit_secret_file))

    def with_password(self, where: str) -> str:
        """A URL is printed without its password. Given back, it gets the one that a layer has for it."""
        if not is_url(where):
            return where
        url = DatabaseUrl.parse(where)
        known = [each.value for each in self._passwords() if each.value == url and each.use == "all"]
        return known[-1].at(url.entry) if known and not url.secrets else url

    @property
    def audit_key_file(self) -> list[Path] | None:
        """Each key of a rotation, the newest last."""
        value = self.get("audit_key_file")
        return [*map(Path, value if isinstance(value, list) else [value])] if value else None

    @property
    def audit_secret_file(self) -> Path | None:
        return self._path("audit_secret_file")

    @property
    def audit_values(self) -> str:
        """To name a secret is to ask for encryption."""
        chosen: str = self.get("audit_values")
        if self.audit_secret_file and chosen == "digests":
            raise ConfigError("A log of digests has no values to encrypt. Drop --digests-only or the secret.")
        return "encrypted" if self.audit_secret_file and chosen == "full" else chosen

    @property
    def has_rules(self) -> bool:
        return any(entry.key[0] == "policy" for entry in self.entries)

    @property
    def warning(self) -> str | None:
        """What the user should hear about an untrusted project file."""
        held = [entry for entry in self.entries if entry.use != "all" and entry.key != ("policy", "ask")]
        if not held:
            return None
        keys = ", ".join(dict.fromkeys(dotted(entry.key) for entry in held))
        state = (
            "or a file that it names has changed since you trusted it"
            if self.trust_lapsed
            else "is not trusted"
        )
        return (
            f"{held[0].source} {state}, so these grant nothing: {keys}. "
            "Read the file, then run `coderuntime config trust`."
        )

    def policy(self) -> Policy:
        granted = self._policy("all")
        if not any(entry.use == "restrict" for entry in self.entries):
            return granted
        # An ask rule can open what was closed, so an untrusted file's rules form a layer of their own.
        return granted.narrow(self._policy("restrict") | Policy(allow=["*"]))

    def capabilities(self) -> list["Capability"]:
        return [*(each for spec in self.specs() for each in self.load(spec)), *self.servers()]

    def servers(self) -> list["Capability"]:
        """Those of MCP and of OpenAPI."""
        from coderuntime.authoring.loading import load

        tables = [{**self.table("openapi", name), "name": name} for name in self.api_names()]
        apis = [api for each in tables for api in load("coderuntime.capabilities:OpenApi", settings=each)]
        if not (paths := self.get("mcp_config")):
            return apis
        from coderuntime.capabilities.mcp import from_config

        return [*apis, *(each for path in paths for each in from_config(path))]

    def api_names(self) -> list[str]:
        return [*{each.key[1]: 0 for each in self.entries if each.key[0] == "openapi" and each.use == "all"}]

    def specs(self) -> list[str]:
        """What to load: `fs` for a root, those under `load`, and those that have a table of settings."""
        specs: list[str] = list(dict.fromkeys(["fs"] * bool(self.root) + self.get("load")))
        named = {"fs", *map(_table_name, specs)}
        tables = (each.key[1] for each in self.entries if each.key[0] == "capabilities" and each.use == "all")
        specs += [name for name in dict.fromkeys(tables) if name not in named]
        return [spec for spec in specs if self.get("capabilities", _table_name(spec), "enabled") is not False]

    def load(self, spec: str) -> list["Capability"]:
        from coderuntime.authoring.loading import load

        settings = self.table("capabilities", _table_name(spec))
        settings.pop("enabled", None)
        if spec == "fs" and not self.root:
            raise ConfigError("caps.fs needs a folder to work in. Give --root DIR.")
        return load(spec, root=self.root, settings=settings or None)

    def make_runtime(self, capabilities: Iterable["Capability"] | None = None, **options: Any) -> "Runtime":
        """`options` are Runtime's own and win, but `hooks`, `protect` and `hide` add to these settings."""
        from coderuntime.api.options import several
        from coderuntime.api.runtime import Runtime
        from coderuntime.config.hooks import load_hooks

        if any(each.key == ("hooks",) and each.value and each.use == "none" for each in self.entries):
            raise ConfigError(  # Whatever else is ignored only grants less, but a hook may be the one guard.
                "The project's coderuntime.toml names hooks, but is not trusted, so nothing runs. "
                "Read it and its hooks, then run `coderuntime config trust`."
            )
        if self.audit_values != "encrypted" and any(map(_asks_for_encryption, self.entries)):
            raise ConfigError(  # To ignore this would put in clear what the user takes to be encrypted.
                "The project's coderuntime.toml asks for encryption, but is not trusted, so nothing runs. "
                "Read it, then run `coderuntime config trust`."
            )
        hooks, sources = load_hooks(self.get("hooks"))
        chosen: dict[str, Any] = {
            "policy": self.policy(),
            "audit": self.audit,
            "audit_key": self.audit_key_file,
            "audit_values": self.audit_values,
            "audit_secret": self.audit_secret_file,
            "limits": self.limits,
            "imports": self.get("imports"),
            "skills": self._path("skills"),
            "timezone": self.get("timezone"),
            "isolation": self.get("isolation"),
            "approval_seconds": self.get("approval_seconds"),
            **options,
            "hooks": [*hooks, *several(options.get("hooks", ()))],
            "protect": [*self.protected(), *sources, *options.get("protect", ())],
            "hide": [*self.hidden(), *options.get("hide", ())],
        }
        return Runtime(self.capabilities() if capabilities is None else list(capabilities), **chosen)

    __call__ = make_runtime

    def protected(self) -> list[Path]:
        """Files that a later run would obey, whether or not they exist yet."""
        paths = [*self.sources, *([self.root / FILE_NAME] if self.root else [])]
        for entry in self.entries:
            if entry.key == ("policy", "files"):
                paths += map(Path, entry.value)
            elif entry.key == ("hooks",):
                paths += [Path(file_of(spec)) for spec in entry.value if is_file_spec(spec)]
        return list(dict.fromkeys(paths))

    def hidden(self) -> list[Path]:
        """Files that hold credentials, and the user's own folder with its record of trust."""
        keys = (*(self.audit_key_file or ()), self.audit_secret_file, self._path("model", "key_file"))
        configs = [Path(each.source) for each in self._passwords() if Path(each.source) in self.sources]
        servers = self.get("mcp_config")
        return [self.user_folder, *filter(None, keys), *map(Path, servers), *env_files_of(servers), *configs]

    def _passwords(self) -> list[Setting]:
        return [each for each in self.entries if isinstance(each.value, DatabaseUrl) and each.value.secrets]

    def _path(self, *key: str) -> Path | None:
        value = self.get(*key)
        return Path(value) if value else None

    def _policy(self, use: str) -> Policy:
        policy = Policy()
        for entry in self.entries:
            if entry.key[0] != "policy" or entry.use != use:
                continue
            try:
                if entry.key[1] != "files":
                    policy |= Policy(**{entry.key[1]: entry.value})
                    continue
                for path in entry.value:
                    if use == "restrict" and not os.path.isfile(path):
                        raise ConfigError(f"the policy {path} is not a file.")
                    policy |= Policy.load(path)
            except ConfigError as error:
                raise ConfigError(f"{entry.source}: {error}" if entry.source else str(error)) from None
        return policy


def env_files_of(mcp_configs: list[str]) -> list[Path]:
    if not mcp_configs:
        return []
    from coderuntime.capabilities.mcp.file import env_files

    return [path for config in mcp_configs for path in env_files(config)]


def _asks_for_encryption(entry: Setting) -> bool:
    """Whether a file that is not trusted does."""
    asks = entry.key == ("audit_secret_file",) or (entry.key, entry.value) == (("audit_values",), "encrypted")
    return asks and entry.use == "none"


def _table_name(spec: str) -> str:
    """The name under [capabilities] that holds a spec's settings: a file's stem, or a module's last part."""
    source = spec.partition(":")[0]
    return Path(source).stem if is_file_spec(spec) else source.rpartition(".")[2]
