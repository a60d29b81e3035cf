"""A link that takes a file's place in the instant before it is opened, after every look at it."""

import os

import pytest
from sessions import EVERYTHING

from coderuntime.capabilities import Files


@pytest.mark.parametrize(
    ("code", "access"),
    [("caps.fs.read('notes')", os.O_RDONLY), ("caps.fs.write('notes', 'x', append=True)", os.O_WRONLY)],
    ids=["read", "append"],
)
def test_a_link_swapped_in_as_the_file_is_opened_is_not_followed(
    make_runtime, tmp_path, monkeypatch, code, access
):
    (root := tmp_path / "root").mkdir()
    (notes := root / "notes").write_text("plain\n")
    (canary := tmp_path / "canary").write_text("CANARY\n")
    real_open = os.open

    def swap_and_open(path, flags, *args, **options):
        if path == "notes" and flags & os.O_ACCMODE == access and not notes.is_symlink():
            notes.unlink()
            notes.symlink_to(canary)
            swapped.append(True)
        descriptor = real_open(path, flags, *args, **options)
        opened.append(os.fstat(descriptor).st_ino)
        return descriptor

    runtime, swapped, opened = make_runtime([Files(root)], policy=EVERYTHING), [], []
    monkeypatch.setattr(os, "open", swap_and_open)
    result = runtime.run(code)
    assert (swapped, canary.stat().st_ino in opened, result.ok) == ([True], False, False)
    assert canary.read_text() == "CANARY\n"
