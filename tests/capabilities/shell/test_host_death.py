"""A program that prints nothing gets no SIGPIPE when its host dies, so only the jail can end it."""

import contextlib

import psutil
from sessions import eventually, is_gone, start_program


def test_a_silent_program_and_its_children_end_with_the_host(root):
    source = """
        import sys
        from coderuntime.capabilities.shell import run_confined
        run_confined(["sh", "-c", "sleep 60 & touch started; wait"], sys.argv[1])
    """
    with start_program(source, root) as host:
        started = eventually((root / "started").exists, 30)
        tree = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    try:
        assert (started, len(tree) >= 4) == (True, True)
        assert eventually(lambda: all(is_gone(each.pid) for each in tree))
    finally:
        for each in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
