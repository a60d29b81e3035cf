"""The manual says only what is so."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from inline_command import command

from coderuntime import Policy

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "coderuntime"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(name, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / name).read_text())


def quoted(name, pattern):
    """What the page puts in backticks, outside its examples, that has this shape."""
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / name).read_text())
    return {each for each in re.findall(r"`([^`]+)`", prose) if re.fullmatch(pattern, each)}


def test_every_test_that_security_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "SECURITY.md").read_text()))
    assert len(named) > 50
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/architecture.md",
        "docs/checkpoints.md",
        "docs/data.md",
        "docs/embedding.md",
        "docs/encryption.md",
        "docs/mistakes.md",
        "docs/modules.md",
        "docs/native-files.md",
        "docs/pictures.md",
        "docs/policy.md",
        "docs/recipes.md",
        "docs/recovery.md",
    ],
)
@pytest.mark.filterwarnings("error:The rule")
def test_the_python_on_the_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(name, "python"))
    assert "assert " in code
    exec(code, {"__name__": "page"})


def test_the_policy_file_on_the_page_loads(tmp_path):
    [text] = blocks("docs/policy.md", "toml")
    (tmp_path / "policy.toml").write_text(text)
    assert "no-send-after-secrets" in str(Policy.load(tmp_path / "policy.toml").to_data())


@pytest.mark.parametrize("transcript", blocks("docs/policy.md", "console"), ids=lambda text: text.split()[3])
def test_the_policy_commands_print_what_the_page_shows(transcript, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed, _, shown = transcript.partition("\n")
    assert command(*shlex.split(typed)[2:]).out == shown


@pytest.mark.parametrize("name", ["docs/architecture.md", "docs/development.md"])
def test_every_path_on_the_page_exists(name):
    paths = quoted(name, r"[\w.-]+/[\w./-]*|\w+\.py")
    assert len(paths) > 15
    assert {path for path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())} == set()


def test_every_class_method_and_function_on_the_architecture_page_exists():
    files = [*PACKAGE.rglob("*.py"), *(ROOT / "capabilities").rglob("*.py")]
    nodes = [node for file in files for node in ast.parse(file.read_bytes()).body]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]

    def methods(name):
        for node in (each for each in classes if each.name == name):
            yield from (each.name for each in node.body if isinstance(each, FUNCTIONS))
            for base in node.bases:
                yield from methods(ast.unparse(base).partition("[")[0])

    defined = {f"{node.name}()" for node in nodes if isinstance(node, FUNCTIONS)}
    for node in classes:
        defined |= {node.name, *(f"{node.name}.{method}" for method in methods(node.name))}
    named = quoted("docs/architecture.md", r"[A-Z]\w+(\.\w+)?|\w+\(\)")
    assert len(named) > 30
    assert named - defined == set()


def test_the_architecture_page_has_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [set(layer.split(" | ")) for layer in contracts[0]["layers"] if layer != "__main__"]
    section = (ROOT / "docs/architecture.md").read_text().partition("## The packages")[2].partition("##")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", section)
    assert [set(re.findall(r"`(\w+)(?:/|\.py)`", cell)) for cell in cells] == layers


def test_security_accounts_for_all_of_the_source():
    named = quoted("SECURITY.md", r"[\w/]+/")
    folders = [*PACKAGE.glob("*/__init__.py"), *PACKAGE.glob("core/*/__init__.py")]
    assert {f"{each.parent.relative_to(PACKAGE)}/" for each in folders} - named == set()
