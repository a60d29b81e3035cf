from sessions import EVERYTHING, kit

from coderuntime import Capability, Limits
from coderuntime.capabilities import Files


def test_a_session_that_filled_its_log_can_still_be_resumed_and_its_writes_committed(make_runtime, tmp_path):
    wordy, root = Capability("wordy", "A menu too long to stand in a record. " * 1000), tmp_path / "root"
    root.mkdir()
    runtime = make_runtime(
        [kit(), wordy, Files(root, staged=True)], policy=EVERYTHING, limits=Limits(log_mb=1)
    )
    with runtime.session() as session:
        assert (
            session.run("caps.fs.write('a', 'x' * 20_000)\nwhile True: caps.kit.echo()").error.kind
            == "budget"
        )
    with runtime.resume(session.id, variables=False) as session:
        session.commit()
    assert (root / "a").read_text() == "x" * 20_000
