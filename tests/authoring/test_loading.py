import os
import sys

import pytest

from coderuntime import ConfigError
from coderuntime.authoring.loading import installed, load

SOURCE = """\
from __future__ import annotations
from dataclasses import dataclass
from coderuntime import Capability
{imports}
demo = Capability("demo", "Démo.", settings={{"unit": "c"}})

@dataclass
class Reading:
    value: int

@demo.action
def {name}() -> Reading:
    return {value}
"""
FACTORY = """\
from coderuntime import Capability

class Store(Capability):
    def __init__(self, root, url, retries=1):
        super().__init__("store", settings={"root": root, "url": url, "retries": retries})
"""


def write(path, text):
    """Every version gets one timestamp, as edits within a second do, which fools cached bytecode."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    os.utime(path, (1_700_000_000, 1_700_000_000))
    return str(path)


def source(name="read", value="1", imports=""):
    return SOURCE.format(name=name, value=value, imports=imports)


def answers(spec):
    (capability,) = load(spec)
    return {name: action.invoke({}, None) for name, action in capability.actions.items()}


def test_a_changed_file_is_executed_again_with_nothing_left_of_the_old(tmp_path):
    assert answers(write(tmp_path / "demo.py", source("old", "1"))) == {"old": 1}
    assert answers(write(tmp_path / "demo.py", source("new", "2"))) == {"new": 2}
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize("on_path", [False, True])
def test_modules_beside_the_file_are_fresh_too_and_protected(tmp_path, monkeypatch, on_path):
    if on_path:
        monkeypatch.syspath_prepend(tmp_path)
    imports = "import beside\nfrom nearby.inner import B"
    spec = write(tmp_path / "demo.py", source(value="beside.A + B", imports=imports))
    for digit in (1, 2):
        write(tmp_path / "beside.py", f"A = {digit}0")
        write(tmp_path / "nearby" / "__init__.py", "")
        write(tmp_path / "nearby" / "inner.py", f"B = {digit}")
        assert answers(spec) == {"read": 11 * digit}
    assert {path.name for path in load(spec)[0].sources} == {
        "demo.py",
        "beside.py",
        "__init__.py",
        "inner.py",
    }
    assert "beside" not in sys.modules


def test_a_file_beside_it_neither_shadows_a_library_nor_answers_a_librarys_optional_import(
    tmp_path, monkeypatch
):
    planted = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(tmp_path / "site" / "somelib.py", "try:\n    import speedups\nexcept ImportError:\n    A = 7")
    write(tmp_path / "work" / "somelib.py", planted)
    write(tmp_path / "work" / "speedups.py", planted)
    monkeypatch.syspath_prepend(tmp_path / "site")
    try:
        spec = write(tmp_path / "work" / "demo.py", source(value="somelib.A", imports="import somelib"))
        assert answers(spec) == {"read": 7}
    finally:
        del sys.modules["somelib"]
    assert not (tmp_path / "ran").exists()
    assert str(tmp_path / "work") not in sys.path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_loads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "demo.py").write_bytes(source().replace("\n", "\r\n").encode(encoding))
    assert load(tmp_path / "demo.py")[0].description == "Démo."


def test_settings_replace_the_declared_defaults(tmp_path):
    spec = write(tmp_path / "demo.py", source())
    assert load(spec, settings={"unit": "f"})[0].settings == {"unit": "f"}
    with pytest.raises(ConfigError, match="no setting 'unti'. Did you mean 'unit'"):  # noqa: RUF043
        load(spec, settings={"unti": "f"})


def test_a_class_is_called_with_the_settings_and_the_root(tmp_path):
    spec = write(tmp_path / "store.py", FACTORY)
    for each in (spec, f"{spec}:Store"):
        (store,) = load(each, root=tmp_path, settings={"url": "u"})
        assert store.settings == {"root": tmp_path, "url": "u", "retries": 1}
    with pytest.raises(ConfigError, match="needs the setting 'url'"):
        load(spec, root=tmp_path)
    with pytest.raises(ConfigError, match="Give --root"):
        load(spec, settings={"url": "u"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1", "defines no Capability"),
        ("\ndef (", "line 2: SyntaxError"),
        ("\n\n1 / 0", "line 3: ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        (
            source().replace("@demo.action", "@demo.action(effect='x')"),
            "line 11: Capability demo, function 'read'",
        ),
    ],
)
def test_a_broken_file_gives_one_line_with_the_place(tmp_path, text, words):
    with pytest.raises(ConfigError, match=rf"Can't load .*demo\.py: .*{words}"):
        load(write(tmp_path / "demo.py", text))


@pytest.mark.parametrize(
    ("spec", "words"),
    [("gone.py", "No such file"), ("htp", "Did you mean 'http'"), ("json:lods", "Did you mean 'loads'")],
)
def test_a_wrong_name_is_refused_with_a_suggestion(spec, words):
    with pytest.raises(ConfigError, match=words):
        load(spec)


def install(folder, package):
    write(folder / f"{package}.py", source())
    info = folder / f"{package}-1.dist-info"
    write(info / "METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    write(info / "entry_points.txt", f"[coderuntime.capabilities]\ndemo = {package}:demo\n")


def test_an_installed_capability_is_imported_only_when_named_and_never_by_guess(tmp_path, monkeypatch):
    install(tmp_path, "first_plugin")
    monkeypatch.syspath_prepend(tmp_path)
    assert "demo" in [each.name for each in installed()]
    assert "first_plugin" not in sys.modules
    assert answers("demo") == answers("first_plugin:demo") == {"read": 1}
    del sys.modules["first_plugin"]
    install(tmp_path / "more", "second_plugin")
    monkeypatch.syspath_prepend(tmp_path / "more")
    with pytest.raises(ConfigError, match="Pick one: first_plugin:demo, second_plugin:demo"):
        load("demo")
