"""Reading the secret, and the ciphers that come from it."""

import pytest

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Secret, WrongSecret

TEXT = "5f" * 16 + "\n" + "a0" * 16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [TEXT, TEXT + "\n", TEXT.replace("\n", "\r\n") + "\r\n", f" {TEXT} \n\n"])
def test_a_secret_file_is_the_same_however_an_editor_saved_it(tmp_path, saved, encoding):
    (tmp_path / "secret").write_bytes(saved.encode(encoding))
    assert Secret.read(tmp_path / "secret") == Secret.read(TEXT.encode())


def test_every_byte_of_a_binary_secret_counts():
    assert Secret.read(b"\n" + b"\x80" * 31) != Secret.read(b" " + b"\x80" * 31)


@pytest.mark.parametrize("content", [b"", b"hunter2\n", b"x" * 31 + b"\r\n", ("x" * 20).encode("utf-16")])
def test_a_short_secret_is_refused(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(ConfigError, match=r"needs 32.*openssl rand"):
        Secret.read(tmp_path / "secret")


def test_what_names_no_secret_file_is_refused_without_showing_a_secret(tmp_path):
    with pytest.raises(ConfigError, match=r"Can't read the secret file .*absent"):
        Secret.read(tmp_path / "absent")
    with pytest.raises(ConfigError, match="Path of a file") as refusal:
        Secret.read("5f" * 32)
    assert "5f5f" not in str(refusal.value)
    assert repr(Secret.read(TEXT.encode())) == "Secret()"


@pytest.mark.parametrize("repeatable", [False, True])
def test_only_the_same_secret_purpose_and_subject_decrypt(repeatable):
    secret = Secret.read(TEXT.encode())
    cipher, others = secret.cipher("a"), [secret.cipher("b"), Secret.read(b"y" * 32).cipher("a")]
    data = cipher.encrypt(b"canary", b"task 1", repeatable=repeatable)
    assert b"canary" not in data and secret.cipher("a").decrypt(data, b"task 1") == b"canary"
    assert (cipher.encrypt(b"canary", b"task 1", repeatable=repeatable) == data) is repeatable
    attempts = [(other, data, b"task 1") for other in others]
    attempts += [(cipher, data, b"task 2"), (cipher, data[:-1], b"task 1"), (cipher, b"", b"task 1")]
    for reader, stored, about in attempts:
        with pytest.raises(WrongSecret):
            reader.decrypt(stored, about)
    assert len({each.mark for each in [cipher, *others]}) == 3
    assert len({each.digest(b"canary") for each in [cipher, *others]}) == 3
