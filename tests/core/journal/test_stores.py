"""What every store promises."""

from hashlib import sha256

import pytest

from coderuntime.core.journal.folder import FolderStore


def test_a_dropped_value_is_gone_and_frees_its_bytes(tmp_path):
    log, digest = FolderStore(tmp_path).log("s"), sha256(b"abc").hexdigest()
    lease = log.lease(create=True)
    lease.put_value(digest, b"abc")
    lease.append(bytearray(b"line\n"))
    assert [lease.drop_value(each) for each in (digest, digest, "../s.jsonl")] == [3, 0, 0]
    lease.sync()
    assert lease.value_bytes() == 0
    with pytest.raises(OSError):
        log.open_value(digest)
    lease.release()
