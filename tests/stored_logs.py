"""Logs by their path, for tests that look inside one."""

from coderuntime.audit.replay import replay as replay_log
from coderuntime.core.journal.chain import Chain, read_key
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.reader import read


def read_records(path, key=None):
    """The fields of each record, once its place in the chain is checked."""
    return (record.fields for record in read(LogFile(path), chain=Chain(key)))


def replay(path, key=None, **options):
    return replay_log(LogFile(path), key=read_key(key), **options)
