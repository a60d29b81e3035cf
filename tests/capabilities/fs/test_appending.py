import hashlib
import os

import pytest
from workspaces import Caller, fill

from coderuntime import Capability, Context, Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs import diff, disk, journal

LINES = "".join(f"{n},some value\n" for n in range(5000)).encode()


@pytest.fixture(params=[False, True], ids=["direct", "staged"])
def either(request, open_fs):
    return open_fs(staged=request.param)


@pytest.mark.parametrize(
    "old", [b"", b"a\nb", LINES, LINES + b"open", b"\xef\xbb\xbf" + LINES, b"\0" + LINES]
)
def test_an_append_is_logged_as_a_rewrite_would_be(either, root, old):
    fill(root, {"f": old})
    for more in (b"one\n", b"tw", b"o\n"):
        either("write", path="f", content=more, append=True)
        before, after = (hashlib.sha256(data).hexdigest() for data in (old, old + more))
        noted = either.noted()[0]
        assert (noted["before"], noted["after"]) == (before, after)
        assert noted["diff"] == diff.unified("f", old, old + more, 20_000)
        old += more
    either.session.commit()
    assert (root / "f").read_bytes() == old


def test_later_appends_neither_read_nor_copy_the_file(either, root, monkeypatch):
    fill(root, {"f": LINES})
    either("write", path="f", content="one\n", append=True)
    with monkeypatch.context() as patch:
        patch.setattr(disk.Disk, "open", None)
        patch.setattr(disk.Disk, "write", None)
        patch.setattr(journal.Journal, "keep", None)
        either("write", path="f", content="é\n", append=True)
    assert either("read_bytes", path="f") == LINES + "one\né\n".encode()


def test_a_change_by_another_program_is_noticed(fs, root):
    fill(root, {"f": LINES})
    fs("write", path="f", content="one\n", append=True)
    fill(root, {"f": LINES * 2})
    fs("write", path="f", content="two\n", append=True)
    assert fs.noted()[0]["after"] == hashlib.sha256(LINES * 2 + b"two\n").hexdigest()


def test_an_append_leaves_the_other_names_of_a_hard_link_alone(open_fs, root):
    os.link(root / ".env", root / "twin")
    assert "hard link" in open_fs().refused("write", path="twin", content="x", append=True)
    open_fs(hard_links=True)("write", path="twin", content="x", append=True)
    assert [(root / name).read_text() for name in (".env", "twin")] == [
        "CANARY timeout\n",
        "CANARY timeout\nx",
    ]


def test_an_append_that_fails_is_taken_back(either, root, monkeypatch):
    def full(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(("notes.md", ".blob")):
            raise OSError(28, "No space left on device")

    either("write", path="notes.md", content="one\n", append=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in either.fails("write", path="notes.md", content="two\n", append=True).message
    assert either("read", path="notes.md") == "timeout\none\n"


def test_appends_cannot_pass_the_size_limit_or_forge_a_journal(open_fs):
    fs, magic = open_fs(max_bytes=10), bytes.fromhex("d9d505f920a163d7")
    assert "over the limit" in fs.fails("write", path="notes.md", content="abc", append=True).message
    fs("write", path="a.db-journal", content=magic[:4])
    assert "SQLite journal" in fs.refused("write", path="a.db-journal", content=magic[4:], append=True)


def test_an_append_drops_the_set_user_bit_as_a_write_does(fs, root):
    (root / "notes.md").chmod(0o6755)
    fs("write", path="notes.md", content="more", append=True)
    assert (root / "notes.md").stat().st_mode & 0o7777 == 0o755


SECRET = "HEADHEADHEADHEAD-TAILTAILTAILTAIL"


@pytest.mark.parametrize(
    ("old", "append"),
    [(SECRET + "x" * 4079 + "\n", True), (SECRET + "x" * 4080, True), ("x" * 19_965 + SECRET + "\n", False)],
    ids=["last line", "open line", "cut diff"],
)
def test_a_diff_never_holds_half_a_secret(make_runtime, root, old, append):
    vault = Capability("vault", "Secrets.")

    @vault.action(effect="read")
    def unlock(ctx: Context) -> None:
        ctx.conceal(SECRET)

    fill(root, {"f": old})
    with make_runtime([Files(root), vault], policy=Policy(allow=["fs.*", "vault.*"])).session() as session:
        Caller(session, "vault")("unlock")
        Caller(session, "fs")("write", path="f", content="new\n", append=append)
        shown = Caller(session, "fs").noted()[0]["diff"]
    assert shown.endswith("new\n") if append else "the rest of this diff" in shown
    assert "HEAD" not in shown and "TAIL" not in shown


def test_a_large_file_is_edited_and_diffed_like_a_small_one(either, root):
    fill(root, {"f": b"first\r\n" + b"filler\r\n" * 100_000 + b"last\r\n"})
    either("edit", path="f", old="filler\nlast", new="é\nend")
    assert either.noted()[0]["diff"].endswith(" filler\r\n-filler\r\n-last\r\n+é\r\n+end\r\n")
    assert "occurs 99999 times" in either.fails("edit", path="f", old="filler", new="").message
