import json
import subprocess
import sys
import tomllib

import pytest

from coderuntime.cli.main import main


@pytest.fixture
def caps(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(["caps", *words])
        return ending.value.code, *capsys.readouterr()

    return run


def test_a_new_package_passes_its_tests_at_once(caps, tmp_path):
    assert caps("new", "e-mail")[0] == 0
    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path / "e-mail", capture_output=True, text=True
    )
    assert "3 passed" in tested.stdout, tested.stdout
    project = tomllib.loads((tmp_path / "e-mail" / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["coderuntime.capabilities"] == {"e_mail": "e_mail_capability:capability"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../out", "must be an identifier"),
        ("class", "Try 'class_'"),
        ("fs", "installed already"),
        ("é", "ASCII"),
    ],
)
def test_a_bad_name_writes_nothing(caps, tmp_path, name, words):
    status, _, error = caps("new", name)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert words in error


def test_an_existing_folder_is_left_alone(caps, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "README.md").write_text("mine")
    status, _, error = caps("new", "notes")
    assert (status, (tmp_path / "notes" / "README.md").read_text()) == (2, "mine")
    assert "not an empty folder" in error


def test_the_list_shows_what_is_installed_and_what_the_policy_offers(caps):
    caps("new", "notes")
    flags = ["--capability", "notes/notes_capability.py", "--allow", "notes.get"]
    listed = json.loads(caps("list", "--json", *flags)[1])
    assert {"db", "fs", "git", "http", "mcp", "shell"} <= {each["name"] for each in listed["installed"]}
    offered = {each["name"]: each["offered"] for each in listed["loaded"][0]["actions"]}
    assert offered == {"notes.get": True, "notes.put": False}
    assert "write  withheld  caps.notes.put(key: str, text: str) -> None" in caps("list", *flags)[1]
