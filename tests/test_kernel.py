"""The public calls with which a capability confines a process of its own."""

import errno
import subprocess

import pytest

from coderuntime import kernel

CONFINED = """
import os, resource
from coderuntime import kernel
kernel.confine(limits={{"RLIMIT_NOFILE": 20}}, files={files!r}, syscalls={syscalls!r})
for attempt in (lambda: open("open/canary"), lambda: open("canary"), lambda: os.nice(1), lambda: os.dup(1)):
    try:
        print(bool(attempt()))
    except OSError as error:
        print(error.errno)
print(resource.getrlimit(resource.RLIMIT_NOFILE)[1])
"""


@pytest.mark.parametrize(("files", "outside"), [({"read": ["open"]}, errno.EACCES), (None, True)])
def test_a_process_is_held_to_its_files_calls_and_limits(tmp_path, files, outside):
    if files and not kernel.landlock_abi():
        pytest.skip("needs Landlock")
    (tmp_path / "open").mkdir()
    for name in ("canary", "open/canary"):
        (tmp_path / name).touch()
    syscalls = kernel.syscall_filter(0, [(errno.EROFS, "setpriority", (0, "EQ", 0))])
    argv, env = kernel.fresh_python(CONFINED.format(files=files, syscalls=syscalls))
    done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["True", str(outside), str(errno.EROFS), "True", "20"], done.stderr


def test_a_refusal_of_an_unknown_call_is_an_error_and_not_left_out():
    with pytest.raises(OSError):
        kernel.syscall_filter(0, [(errno.EPERM, "no_such_call")])
