import functools
import tempfile

import pytest

from coderuntime import ConfinementError
from coderuntime.capabilities.shell import run_confined


@functools.cache
def obstacle():
    with tempfile.TemporaryDirectory() as folder:
        try:
            run_confined(["true"], folder)
        except ConfinementError as error:
            # Only what the machine lacks is a reason to skip. Any other failure is ours.
            if not any(
                word in str(error) for word in ("unshare", "Landlock", "_map", "setgroups", "mount /:")
            ):
                raise
            return str(error)
    return None


@pytest.fixture
def root(tmp_path):
    if obstacle():
        pytest.skip(obstacle())
    (tmp_path / "root").mkdir()
    return tmp_path / "root"
