"""What is public stays supported. This pins it: add to the list, but take nothing away.

After adding something public, run this file with python to write the list again.
"""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer.main

import coderuntime
from coderuntime.api import forms
from coderuntime.cli.main import COMMANDS

PINNED = Path(__file__).parent / "fixtures" / "public-surface.txt"
PACKAGE = Path(coderuntime.__file__).parent
MODULES = [
    "",
    ".agent",
    ".capabilities",
    ".capabilities.mcp",
    ".capabilities.shell",
    ".kernel",
    ".testing",
    ".text",
    ".matching",
]
MORE = [("coderuntime.config", "load_settings"), ("coderuntime.audit.report", "render_report")]
# Reachable from public names, but only for the runtime's own use.
INTERNAL = re.compile(
    r"coderuntime\.(Session\(|Policy\.(ledger|might_allow|validate)|capabilities\.(shell\.Shell|mcp\.McpServer))"
    r"|coderuntime\.(agent\.Agent\b|cluster\.RaySession\.__init__)"
)


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # An exception that takes what its built-in base takes.
        return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in found
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def members(path, kind):
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    ours = [kind, *(base for base in kind.__mro__ if base.__module__ == forms.__name__)]
    for name in sorted(fields | {name for each in ours for name in vars(each) if not name.startswith("_")}):
        member = getattr(kind, name, None)
        yield f"{path}.{name}{parameters(member) if inspect.isroutine(member) and name not in fields else ''}"


def imported():
    modules = [importlib.import_module(f"coderuntime{name}") for name in MODULES]
    for module, name in [
        *((each.__name__, name) for each in modules for name in sorted(each.__all__)),
        *MORE,
    ]:
        value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
        yield path + parameters(value)
        if inspect.isclass(value):
            yield from members(path, value)


def methods(kind):
    """A class's own, and then those that it inherits from the shared forms."""
    shared = {getattr(each, "name", None): each for each in ast.parse(inspect.getsource(forms)).body}
    found = {each.name: each for each in kind.body if hasattr(each, "args")}
    for base in (ast.unparse(each).partition("[")[0] for each in kind.bases):
        if base in shared:
            found |= {name: each for name, each in methods(shared[base]).items() if name not in found}
    return found


def unimported():
    """Read from the source, since these need extras that the main suite does not install."""
    for folder in ("adapters", "cluster"):
        trees = {path: ast.parse(path.read_text()) for path in sorted((PACKAGE / folder).rglob("*.py"))}
        for path, tree in trees.items():
            listed = [
                n.value
                for n in tree.body
                if isinstance(n, ast.Assign) and "__all__" in ast.unparse(n.targets[0])
            ]
            module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
                ".__init__"
            )
            near = [
                t
                for p, t in trees.items()
                if p == path or (path.stem == "__init__" and p.parent == path.parent)
            ]
            for name in ast.literal_eval(listed[0]) if listed else ():
                node = next(n for each in near for n in each.body if getattr(n, "name", None) == name)
                for function in methods(node).values() if isinstance(node, ast.ClassDef) else [node]:
                    if hasattr(function, "args") and not re.match("_(?!_init__)", function.name):
                        names = [each.arg for each in [*function.args.args, *function.args.kwonlyargs]]
                        names = [each for each in names if each != "self" and each[0] != "_"]
                        member = "" if function is node else f".{function.name}"
                        yield f"{module}.{name}{member}({', '.join(names)})"


def flags(words, command):
    for name, each in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{words} {name}", each)
    yield " ".join(
        [words, *sorted(flag for param in command.params for flag in param.opts if flag[0] == "-")]
    )


def routes():
    for path in sorted((PACKAGE / "service").glob("*.py")):
        found = re.findall(r'@\w+\.(get|post|put|delete)\(\s*"([^"]+)"', path.read_text())
        yield from (f"{method.upper()} {route}" for method, route in found)


def surface():
    yield from (line for line in imported() if not INTERNAL.match(line))
    yield from (line for line in unimported() if not INTERNAL.match(line))
    for name in COMMANDS:
        app = importlib.import_module(f"coderuntime.cli.{name}").app
        yield from flags(f"coderuntime {name}", typer.main.get_command(app))
    yield from routes()


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
