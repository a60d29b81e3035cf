import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import Caller, fill, snapshot

from coderuntime import Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs.diff import unified

pytestmark = pytest.mark.stress

PIECES = [
    "", ".", "..", "src", "a.py", ".env", ".git", "config", "secret", "key", "out", "up", "alias", "loop",
    "outside", "root", "canary", "*", "**", "[", "{a,b}", "\\", "\0", "\udcff", "\ud800", "x" * 256,
]  # fmt: skip
TYPED = {
    "PermissionDenied", "FileNotFoundError", "FileExistsError", "IsADirectoryError", "NotADirectoryError",
    "OSError", "ValueError",
}  # fmt: skip
GUARDED = dict.fromkeys(("outside/canary", "root/.env", "root/.git/config", "root/src/secret/key"), b"CANARY")
paths = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=4).map("/".join)


def calls(first, second):
    yield from ((action, {"path": first}) for action in ("read", "read_bytes", "stat", "list"))
    yield "glob", {"pattern": first}
    yield "search", {"pattern": "CANAR.", "glob": first}
    yield "edit", {"path": first, "old": "A", "new": "B"}
    yield "move", {"source": first, "target": second}
    yield "write", {"path": second, "content": "x", "append": True}
    yield "read", {"path": second}
    yield "delete", {"path": first}
    yield "mkdir", {"path": first}


@given(paths, paths, st.booleans())
def test_any_path_gives_a_typed_error_or_stays_within_the_rules(runtime, first, second, staged):
    GUARDED = dict.fromkeys(
        ("outside/canary", "root/.env", "root/.git/config", "root/src/secret/key"), b"CANARY"
    )
    with tempfile.TemporaryDirectory() as folder:
        top = fill(Path(folder), GUARDED | {"root/src/a.py": "A"})
        links = {"out": top / "outside", "up": "..", "alias": ".env", "loop": "loop", "key": "src/secret"}
        for name, target in links.items():
            (top / "root" / name).symlink_to(target)
        policy = Policy(allow=["fs.*"], deny=["fs.*:**/.env", "fs.*:src/secret/**"])
        with runtime.session(capabilities=[Files(top / "root", staged)], policy=policy) as session:
            for action, args in calls(first, second):
                result = Caller(session, "fs").attempt(action, **args)
                assert result.ok or result.error.type in TYPED, (action, result.error)
                assert not re.search(f"CANARY|{top.name}", repr((result.value, result.error)))
            session.commit()
        after = snapshot(top)
        assert GUARDED.items() <= after.items()
        assert {name for name in after if not name.startswith("root/")} == {
            "root",
            "outside",
            "outside/canary",
        }


names = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
steps = st.one_of(
    st.tuples(st.just("write"), st.fixed_dictionaries({"path": names, "content": st.sampled_from("12")})),
    st.tuples(st.just("move"), st.fixed_dictionaries({"source": names, "target": names})),
    st.tuples(st.sampled_from(["delete", "mkdir", "read", "list"]), st.fixed_dictionaries({"path": names})),
)


@pytest.mark.slow
@given(st.lists(steps, min_size=3, max_size=12))
def test_staging_then_committing_is_the_same_as_writing(runtime, work):
    outcomes = []
    for staged in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            root = fill(Path(folder), {"a/a": "1", "a/b/a": "2"})
            with runtime.session(capabilities=[Files(root, staged)]) as session:
                results = [Caller(session, "fs").attempt(action, **args) for action, args in work]
                session.commit()
            outcomes.append(
                ([(each.value, each.error and each.error.type) for each in results], snapshot(root))
            )
    assert outcomes[0] == outcomes[1]


def patched(old, diff):
    lines, result, at = old.splitlines(keepends=True), [], 0
    for line in diff.replace("\n\\ No newline at end of file", "\0").splitlines(keepends=True)[2:]:
        line = line.replace("\0\n", "")
        if hunk := re.match(r"@@ -(\d+)(,0 )?", line):
            start = int(hunk[1]) - (not hunk[2])
            result, at = result + lines[at:start], start
            continue
        if line[0] != "+":
            assert lines[at] == line[1:]
            at += 1
        result += [line[1:]] * (line[0] != "-")
    return "".join(result + lines[at:])


texts = st.lists(st.sampled_from("aaaabbcdefghijklm"), max_size=60).map("\n".join)


@given(texts, texts, st.sampled_from(["", "\n"]))
def test_a_diff_turns_the_old_text_into_the_new(old, new, ending):
    assert patched(old, unified("f", old.encode(), (new + ending).encode(), 10**6)) == new + ending


def test_the_diff_of_a_large_shuffled_file_is_bounded():
    old, new = ("".join(f"{n * step % 150}\n" for n in range(100_000)).encode() for step in (1, 7))
    diff = unified("f", old, new, 1000)
    assert len(diff) < 2000 and "the rest of this diff is not shown" in diff
