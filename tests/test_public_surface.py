"""What is public stays supported. This pins it: add to the list, but take nothing away.

After adding something public, run this file with python to write the list again.
"""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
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
    ".stores",
    ".testing",
    ".text",
    ".matching",
]
MORE = [("coderuntime.config", "load_settings"), ("coderuntime.audit.report", "render_report")]
# Reachable from public names, but only for the runtime's own use.
INTERNAL = re.compile(
    r"coderuntime\.(Session\(|Policy\.(ledger|might_allow|validate)|capabilities\.(shell\.Shell|mcp\.McpServer))"
    r"|coderuntime\.(agent\.Agent\b|cluster\.RaySession\.__init__|stores\.DatabaseUrl\.(at|of))"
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
    for path in sorted((PACKAGE / "service").rglob("*.py")):
        found = re.findall(r'@\w+\.(get|post|put|delete)\(\s*"([^"]+)"', path.read_text())
        yield from (f"{method.upper()} {route}" for method, route in found)


def surface():
    yield from (line for line in imported() if not INTERNAL.match(line))
    yield from (line for line in unimported() if not INTERNAL.match(line))
    for name in COMMANDS:
        app = importlib.import_module(f"coderuntime.cli.{name}").app
        yield from flags(f"coderuntime {name}", typer.main.get_command(app))
    yield from routes()


def parts(line):
    """A line's name, the parameters that go by position, and all of its parameters or flags."""
    name, _, listed = re.split(r"(\(| (?=-)|$)", line, maxsplit=1)
    words = listed.removesuffix(")").replace(",", " ").split()
    ordered = words[: words.index("*")] if "*" in words else words if "(" in line else []
    return name, ordered, set(words) - {"*"}


def still_offers(now, pinned):
    """Whether a program written against the pinned line works with today's."""
    (name, ordered, words), (old_name, old_ordered, old_words) = parts(now), parts(pinned)
    # Lines that were read from the source show neither defaults nor which parameters are keywords.
    from_source = name.startswith(("coderuntime.adapters", "coderuntime.cluster"))
    optional = all(word.endswith("=") or word[0] in "*-" for word in words - old_words)
    in_place = ordered[: len(old_ordered)] == old_ordered
    return name == old_name and old_words <= words and in_place and (optional or from_source)


def test_all_that_was_ever_pinned_is_still_offered_and_all_that_is_offered_is_pinned():
    offered, pinned = list(surface()), PINNED.read_text().splitlines()
    assert [line for line in offered if line not in pinned] == []
    changed = [line for line in pinned if line not in offered]
    assert [line for line in changed if not any(still_offers(now, line) for now in offered)] == []


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=, c=, *, k=, m=)", True),
        ("f(a, c=, b=, *, k=)", False),
        ("f(a, b=, *, k=, m)", False),
        ("f(a, b=)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, kept):
    assert still_offers(now, "f(a, b=, *, k=)") is kept


if __name__ == "__main__":
    pinned = PINNED.read_text().splitlines()
    PINNED.write_text("\n".join([*pinned, *(line for line in surface() if line not in pinned)]) + "\n")
