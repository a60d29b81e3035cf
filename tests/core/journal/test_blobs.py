"""Bytes that a record names, and that may be dropped later."""

import pytest

from coderuntime.audit.verify import verify_log
from coderuntime.core.errors import AuditError, LogFull
from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.wire.values import encode


@pytest.fixture
def writer(tmp_path):
    writer = LogWriter.create(FolderStore(tmp_path).log("s"), None)
    writer.append({"event": "session.start"})
    yield writer
    writer.release()


def keep(writer, data):
    writer.append({"event": "kept", "data": writer.put_blob(data)})
    writer.commit(durable=True)
    return list(read(writer.log))[-1]


def test_a_dropped_blob_gives_its_room_back_and_the_log_still_verifies(writer):
    writer.most_bytes, data = 1 << 20, bytes(range(256)) * 3000
    record = keep(writer, data)
    assert record.blob("data") == data
    with pytest.raises(LogFull):
        writer.put_blob(data)
    writer.drop_blob(record.fields["data"])
    assert record.blob("data") is None
    assert keep(writer, memoryview(data)).blob("data") == data
    assert verify_log(writer.log).ok


def test_dropping_a_blob_leaves_an_equal_blob_and_an_equal_value(writer):
    data = encode("x" * 20_000)
    writer.append({"event": "call.end"}, {"result": data})
    first, second = keep(writer, data), keep(writer, data)
    writer.drop_blob(first.fields["data"])
    assert second.blob("data") == list(read(writer.log))[1].encoded("result") == data


def test_an_altered_blob_is_refused_and_fails_verification(writer, tmp_path):
    record = keep(writer, b"one")
    (tmp_path / "s" / record.fields["data"]["value"]).write_bytes(b"two")
    with pytest.raises(AuditError, match="altered"):
        record.blob("data")
    assert verify_log(writer.log).status == "tampered"
