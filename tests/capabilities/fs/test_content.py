import codecs

import pytest
from workspaces import fill

from coderuntime.capabilities.fs.content import decode, edited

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


@pytest.mark.parametrize("times", [1, 1000])
def test_appending_continues_the_files_encoding(fs, root, times):
    for name, data in MARKED.items():
        fill(root, {name: data})
        fs("write", path=name, content=TEXT * times, append=True)
        fs("write", path=name, content="é", append=True)
        assert fs.noted()[0]["diff"].endswith(" prix = 5 €\r\n+é\n\\ No newline at end of file\n")
        assert fs("read", path=name) == TEXT * (times + 1) + "é"
    fs("write", path="be", content="ü", encoding="utf-16", append=True)
    assert (root / "be").read_bytes().endswith(b"\0\xe9\0\xfc")
    late = {"late": b"ascii\n" * times + b"\xe9"}
    for name, data in (UNMARKED | late).items():
        fill(root, {name: data})
        assert "encoding=" in fs.fails("write", path=name, content="é", append=True).message


@pytest.mark.parametrize("encoding", ["zlib", "punycode", "klingon", "a\0", "cp1252"])
def test_an_encoding_that_cannot_be_right_is_refused(encoding):
    with pytest.raises(ValueError, match=r"not a file encoding|byte order mark"):
        decode(MARKED["bom"], "f", encoding)


@pytest.mark.parametrize(
    ("text", "encoding", "old"),
    [
        ("アイス\n", "shift_jis", "A"),
        ("表示\n", "shift_jis", "\\"),
        ("x = 功\n", "big5", "\\"),
        ("丂\n", "gbk", "@"),
        ("a😀\n", "gb18030", "6"),
        ("갂\n", "cp949", "A"),
        ("日本\n", "iso2022_jp", "F"),
        ("ア\n", "shift_jis", "ƒ"),
    ],
)
def test_edit_never_changes_part_of_a_character(fs, root, text, encoding, old):
    fill(root, {"f": text.encode(encoding)})
    assert "encoding=" in fs.fails("edit", path="f", old=old, new="Z").message
    assert "does not occur" in fs.fails("edit", path="f", old=old, new="Z", encoding=encoding).message
    assert (root / "f").read_bytes() == text.encode(encoding)


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "big5", "euc_jp", "iso2022_jp"])
def test_edit_changes_ascii_that_stands_apart_in_any_encoding(fs, root, encoding):
    fill(root, {"f": "日本 = 10\r\n".encode(encoding)})
    fs("edit", path="f", old="10", new="20")
    fs("edit", path="f", old="本", new="中", encoding=encoding)
    assert (root / "f").read_bytes() == "日中 = 20\r\n".encode(encoding)


def test_search_takes_an_encoding_and_a_mark_outranks_it(fs, root):
    line = "цена = 10"
    fill(root, {"ru": line.encode("cp1251"), "marked": line.encode("utf-16"), "binary": b"\0\0\1= 10"})
    assert fs("search", pattern="= 10", encoding="cp1251") == [
        {"path": name, "line": 1, "text": line} for name in ("marked", "ru")
    ]
    assert "not a file encoding" in fs.fails("search", pattern="x", glob="*.none", encoding="zlib").message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_need_not_start_with_a_latin_letter(fs, root, encoding):
    fill(root, {"f": "€ 5 a piece\n".encode(encoding), "names": b"a piece\0of this\0"})
    assert fs("search", pattern=".", glob="{f,names}") == [{"path": "f", "line": 1, "text": "€ 5 a piece"}]
    assert f"encoding={encoding!r}" in fs.fails("read", path="f").message


def test_a_stray_byte_does_not_hide_the_utf8_around_it(fs, root):
    fill(root, {"f": "café\n".encode() + b"\xa3 5\n"})
    assert [hit["text"] for hit in fs("search", pattern="café|£")] == ["café", "£ 5"]
