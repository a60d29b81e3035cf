"""A preview changes when its facts do, and only then; and a handler acts only on the facts last shown."""

import subprocess

import pytest
from workspaces import fill, snapshot

from coderuntime import CapabilityError, Policy
from coderuntime.capabilities import Files, Git, previews
from coderuntime.capabilities.fs import disk

LONG = "".join(f"line {n}\n" for n in range(40_000))
CASES = {
    "write": ("caps.fs.write('f', 'new')", "a\n", "b\n"),
    "created": ("caps.fs.write('f', 'new')", None, ""),
    "binary": ("caps.fs.write('f', 'new')", "\0a", "\0b"),
    "cut": ("caps.fs.write('f', 'new')", LONG + "a", LONG + "b"),
    "large": ("caps.fs.write('f', 'new')", "a" * (5 << 20), "b" * (5 << 20)),
    "edit": ("caps.fs.edit('f', 'x', 'y')", "x\na\n", "x\nb\n"),
    "append": ("caps.fs.write('f', 'new', append=True)", LONG, LONG + "b\n"),
    "append binary": ("caps.fs.write('f', b'new', append=True)", "\0a" + LONG, "\0b" + LONG),
    "delete": ("caps.fs.delete('f')", "\0a", "\0b"),
    "move": ("caps.fs.move('f', 'other')", "a", "b"),
    "move onto": ("caps.fs.move('other', 'f')", None, "b"),
    "move over": ("caps.fs.move('other', 'f')", "a", "b"),
    "commit": ("caps.git.commit('message')", "a", "b"),
}
ASKING = Policy(allow=["fs.read"], ask=["fs.write", "fs.delete", "git.commit"])


@pytest.fixture
def root(tmp_path):
    subprocess.run(["git", "init", "-q", fill(tmp_path / "root", {"other": "other"})], check=True)
    return tmp_path / "root"


def visible(root):
    return {name: data for name, data in snapshot(root).items() if not name.startswith(".git/objects")}


@pytest.mark.parametrize(("code", "old", "newer"), CASES.values(), ids=CASES)
def test_a_change_after_the_last_preview_stops_the_call(make_runtime, root, monkeypatch, code, old, newer):
    fill(root, {} if old is None else {"f": old})
    runtime = make_runtime([Files(root), Git(root)], policy=ASKING, approver=lambda request: True)
    confirm, expected = previews.confirm, []

    def meddle(*args):
        expected.append(visible(fill(root, {"f": newer})))
        return confirm(*args)

    with monkeypatch.context() as patch:
        patch.setattr(previews, "confirm", meddle)
        error = runtime.run(code).error
    assert error.retryable and "changed while this call was under way" in error.message
    assert [visible(root)] == expected
    assert runtime.run(code).ok


@pytest.mark.parametrize("staged", [False, True])
def test_an_edit_does_not_erase_what_another_program_saves_meanwhile(make_runtime, root, monkeypatch, staged):
    runtime = make_runtime([Files(root, staged)], policy=Policy(allow=["fs.*"]))
    require_writable = disk.Disk.require_writable

    def meddle(self, name):
        fill(root, {"other": "by hand"})
        require_writable(self, name)

    monkeypatch.setattr(disk.Disk, "require_writable", meddle)
    with runtime.session() as session:
        session.run("caps.fs.edit('other', 'other', 'edited')")
        try:
            session.commit()
        except CapabilityError as error:
            assert "changed on disk" in str(error)
    assert snapshot(root)["other"] == b"by hand"


@pytest.mark.parametrize(("code", "old", "newer"), CASES.values(), ids=CASES)
def test_a_call_is_asked_about_again_only_while_its_facts_change(make_runtime, root, code, old, newer):
    fill(root, {} if old is None else {"f": old})
    asked = []

    def approver(request):
        asked.append(request.preview)
        fill(root, {"f": newer})  # The second time, only its time of change is new.
        return True

    assert make_runtime([Files(root), Git(root)], policy=ASKING, approver=approver).run(code).ok
    assert len(asked) == len(set(asked)) == 2
