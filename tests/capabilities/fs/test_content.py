import codecs

import pytest
from workspaces import fill

from coderuntime.capabilities.fs.content import appended, decode, edited

TEXT = "café\r\nprix = 5 €\r\n"
MARKED = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "le": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "wide": TEXT.encode("utf-32"),
}
UNMARKED = {"cp1252": TEXT.encode("cp1252"), "utf-16-le": TEXT.encode("utf-16-le")}


def test_marked_files_read_alike_and_others_ask_for_their_encoding(fs, root):
    fill(root, MARKED | UNMARKED)
    assert {fs("read", path=name) for name in MARKED} == {TEXT}
    for name in UNMARKED:
        error = fs.fails("read", path=name)
        assert (error.type, f"encoding={name!r}" in error.message) == ("ValueError", True)
        assert fs("read", path=name, encoding=name) == TEXT


def test_search_reads_every_encoding_and_skips_binaries(fs, root):
    line = "prix = 5 €"
    mixed = {"mixed": "é\n".encode() + line.encode("cp1252"), "mac": f"a\r{line}\r".encode()}
    fill(root, MARKED | UNMARKED | mixed | {"binary": b"\x89PNG\0\0\1\n" + line.encode()})
    expected = [{"path": name, "line": 2, "text": line} for name in sorted(MARKED | UNMARKED | mixed)]
    assert fs("search", pattern="^prix.*€$") == expected


def test_edit_keeps_encoding_line_ends_and_mode(fs, root):
    fill(root, {"run": MARKED["be"]})
    (root / "run").chmod(0o751)
    fs("edit", path="run", old="café\nprix", new="thé\n\ncoût")
    assert (root / "run").read_bytes() == codecs.BOM_UTF16_BE + "thé\r\n\r\ncoût = 5 €\r\n".encode(
        "utf-16-be"
    )
    assert (root / "run").stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize(
    ("data", "old", "new", "expected"),
    [
        (b"a\r\nb\nc\r\nd", "b\nc", "x\ny", b"a\r\nx\ny\r\nd"),
        (b"a\r\nb\nc\r\nd", "d", "d\ne", b"a\r\nb\nc\r\nd\r\ne"),
        (b"a\r\nb\r\n", "\nb\r\n", "", b"a"),
        (b"a\rb\r", "a\nb", "b\na", b"b\ra\r"),
        (b"\xef\xbb\xbfa", "a", "é", b"\xef\xbb\xbf\xc3\xa9"),
        (b"caf\xe9 \x81 5", "5", "6", b"caf\xe9 \x81 6"),
        (b"caf\xe9", "café", "thé", b"th\xe9"),
    ],
)
def test_edit_changes_only_the_match(data, old, new, expected):
    assert edited(data, old, new, "f", None) == expected


@pytest.mark.parametrize(
    ("data", "old", "new", "cause"),
    [
        (b"a a a", "a", "b", "occurs 3 times"),
        (b"aaa", "aa", "b", "occurs 2 times"),
        (b"a", "z", "b", "does not occur"),
        (b"a", "", "b", "empty"),
        (b"\xe9 a", "a", "é", "encoding="),
        (b"\xe9", "é", "日", "can't be written"),
        (b"\1\0\0a", "a", "b", "not text"),
    ],
)
def test_edit_refuses_to_guess(data, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        edited(data, old, new, "f", None)


def test_appending_continues_the_files_encoding():
    for data in MARKED.values():
        assert decode(appended(data, "é", "f", None), "f")[0] == TEXT + "é"
    assert appended(MARKED["be"], "é", "f", "utf-16") == MARKED["be"] + b"\0\xe9"
    for data in UNMARKED.values():
        with pytest.raises(ValueError, match="encoding="):
            appended(data, "é", "f", None)


@pytest.mark.parametrize("encoding", ["zlib", "punycode", "klingon", "a\0", "cp1252"])
def test_an_encoding_that_cannot_be_right_is_refused(encoding):
    with pytest.raises(ValueError, match=r"not a file encoding|byte order mark"):
        decode(MARKED["bom"], "f", encoding)
