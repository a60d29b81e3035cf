"""`coderuntime config`: each setting with its layer, and trust in a project file."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from coderuntime.audit.masking import MASK, mask_json
from coderuntime.cli.options import AsJson, Settings, make_app, runtime_flags
from coderuntime.cli.terminal import print_json, say
from coderuntime.config import trust as store
from coderuntime.config.layers import read_config
from coderuntime.config.schema import dotted, option
from coderuntime.config.settings import Setting
from coderuntime.text import visible

app = make_app("Show each setting with its layer, or trust a project file.")

Project = Annotated[Path, typer.Argument(metavar="FILE", help="The project file, or its folder.")]
_SECRET = re.compile(r"(?i)(?:token|secret|password|credentials?|headers|authorization|key|^env)\Z")
_NOTES = {"all": "", "restrict": ", untrusted: may only restrict", "none": ", untrusted: ignored"}
_WIDEST = 60


@app.callback(invoke_without_command=True)
@runtime_flags
def config(context: typer.Context, settings: Settings, as_json: AsJson = False) -> None:
    entries = _standing(settings)
    if as_json:
        print_json(
            [
                {"key": dotted(e.key), "value": _value(e), "layer": e.layer, "source": e.source, "use": e.use}
                for e in entries
            ]
        )
        return
    files = {each.source: each.layer for each in settings.entries if each.layer in ("user", "project")}
    for source, layer in files.items():
        print(visible(f"# {layer}: {source}", one_line=True))
    lines = [visible(_setting(entry), one_line=True) for entry in entries]
    width = max(len(line) for line in lines if len(line) <= _WIDEST)
    for line, entry in zip(lines, entries, strict=True):
        source = f" ({entry.source})" if entry.source and entry.layer != files.get(entry.source) else ""
        print(f"{line:<{width}}  # {visible(entry.layer + source, one_line=True)}{_NOTES[entry.use]}")


@app.command()
def trust(file: Project = Path(store.FILE_NAME)) -> None:
    """Let a project file load code, grant rights and choose the endpoint, until it changes."""
    project = read_config(_located(file), "project")
    store.trust(project.path, project.fingerprint, store.user_folder())
    say(f"Trusted {project.path} as it is now, with:")
    for entry in project.everything:
        say(visible(f"  {_setting(entry)}" + f" ({entry.layer})" * (entry.layer != "project"), one_line=True))


@app.command()
def untrust(file: Project = Path(store.FILE_NAME)) -> None:
    """Withdraw the trust in a project file."""
    store.distrust(_located(file), store.user_folder())
    say(f"{_located(file)} is not trusted.")


def _located(file: Path) -> Path:
    path = file / store.FILE_NAME if file.is_dir() else file
    # The folder is resolved, as the working folder is. A file that is a link is trusted where it lies.
    return path.parent.resolve() / path.name


def _standing(settings: Settings) -> list[Setting]:
    """The entries in force, and those held back, in the order of a file."""
    last = {entry.key: entry for entry in settings.entries if entry.use == "all"}
    entries = [e for e in settings.entries if e.use != "all" or option(e.key).adds or last[e.key] is e]
    if ("audit",) not in last:
        entries.append(Setting(("audit",), str(settings.audit), "default"))
    return sorted(entries, key=lambda entry: (len(entry.key) > 1, entry.key))


def _value(entry: Setting) -> Any:
    def hide(name: str, value: Any) -> Any:
        if _SECRET.search(name) and not isinstance(value, (bool, int, float)):
            return MASK
        return {key: hide(key, each) for key, each in value.items()} if isinstance(value, dict) else value

    return mask_json(hide(entry.key[-1], json.loads(json.dumps(entry.value, default=str))))


def _setting(entry: Setting) -> str:
    return f"{dotted(entry.key)} = {json.dumps(_value(entry), ensure_ascii=False)}"
