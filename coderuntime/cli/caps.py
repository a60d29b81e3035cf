"""`coderuntime caps`: see which capabilities there are, and start a new one."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Any

import typer

from coderuntime.authoring import Capability
from coderuntime.authoring.loading import installed
from coderuntime.authoring.names import check_name
from coderuntime.cli.options import AsJson, make_app, runtime_flags
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy import Policy
from coderuntime.text import visible

app = make_app("List capabilities, or start a new one.")

_TEMPLATES = {
    "README.md": "new-readme.txt",
    "pyproject.toml": "new-pyproject.txt",
    "$module.py": "new-module.txt",
    "tests/test_$name.py": "new-test.txt",
}


@app.command("list")
@runtime_flags
def list_capabilities(settings: Settings, as_json: AsJson = False) -> None:
    """Show what is installed, and the actions of what the flags and the configuration load."""
    policy = settings.policy()
    loaded = [_loaded(each, policy) for each in sorted(settings.capabilities(), key=lambda each: each.name)]
    available = [
        {"name": each.name, "source": each.value, "package": each.dist.name if each.dist else ""}
        for each in installed()
    ]
    if as_json:
        print(json.dumps({"installed": available, "loaded": loaded}, indent=2))
        return
    print("Installed. Each needs --capability NAME and a rule before a snippet can use it.")
    _print_rows([(each["name"], each["package"], each["source"]) for each in available])
    for each in loaded:
        print(visible(f"\nLoaded: {each['name']}. {' '.join(each['description'].split())}".rstrip()))
        _print_rows(
            [
                (action["effect"], "offered" if action["offered"] else "withheld", action["signature"])
                for action in each["actions"]
            ]
        )
    if not all(action["offered"] for each in loaded for action in each["actions"]):
        print("\nwithheld: the policy can allow no call to it, so a model is not shown it. See --allow.")


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What snippets write after `caps.`.")],
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Write here instead of ./NAME.")
    ] = None,
) -> None:
    """Write a package with a working capability and its tests."""
    short = check_name(name.replace("-", "_"), "capability")
    if not short.isascii():
        raise ConfigError(f"{name!r} can't name a package. Use ASCII letters, digits and underscores.")
    if any(each.name == short for each in installed()):
        raise ConfigError(f"A capability named {short!r} is installed already. Choose another name.")
    folder = folder or Path(name)
    # The suffix keeps a capability named `email` or `calendar` from shadowing the standard library's module.
    words = {"name": short, "module": f"{short}_capability"}
    words["distribution"] = words["module"].replace("_", "-")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigError(f"{folder} exists and is not an empty folder. Choose another name, or --dir.")
        for target, template in _TEMPLATES.items():
            path = folder / Template(target).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = files("coderuntime.cli").joinpath("assets", template).read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(words), encoding="utf-8")
            print(visible(str(path)))
    except OSError as error:
        raise ConfigError(f"Can't write {error.filename or folder}: {error.strerror}.") from None
    typer.echo(visible(f"Next: cd {shlex.quote(str(folder))} && python -m pytest"), err=True)


def _loaded(capability: Capability, policy: Policy) -> dict[str, Any]:
    actions = [
        {
            "name": action.name,
            "effect": action.effect,
            "offered": policy.might_allow(action.name, action.effect, action.operations),
            "signature": action.signature,
            "description": action.description,
            "schema": action.schema,
        }
        for _, action in sorted(capability.actions.items())
    ]
    return {"name": capability.name, "description": capability.description, "actions": actions}


def _print_rows(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"  {visible(line.rstrip(), one_line=True)}")
