"""The scrubber takes out secrets and nothing else, at a cost that a snippet can't raise."""

import pytest
from sessions import EVERYTHING

from coderuntime import Capability, CapabilityError
from coderuntime.core.journal.scrubber import scrub_value
from coderuntime.core.session.literals import sensitive_values
from coderuntime.core.wire.values import decode, encode
from coderuntime.text import Scrubber


@pytest.mark.parametrize("secret", ["CANARY-1234", "пароль-1234", 'quo"te\\d/é'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_secret_is_found_in_text_and_in_bytes_of_any_unicode_encoding(secret, encoding):
    value = [f"a {secret} b", b"\xff" + secret.encode(encoding), {secret: ("other", b"other")}]
    clean = decode(scrub_value(Scrubber(secret), encode(value)))
    assert clean == ["a [redacted] b", b"\xff[redacted]", {"[redacted]": ("other", b"other")}]


def test_one_allowance_of_work_covers_all_the_parts_of_a_value():
    scrubber = Scrubber([f"zzzz{n}" for n in range(15_000)])
    assert decode(scrub_value(scrubber, encode([b"zzzz"]))) == [b"zzzz"]
    assert decode(scrub_value(scrubber, encode([b"zzzz"] * 6000))) == "[redacted]"


def test_a_value_that_many_names_share_is_read_once():
    cap = Capability("c")
    cap.action(name="login", sensitive=True)(lambda key: None)
    names = [f"a{n}" for n in range(50)]
    code = f"{' = '.join(names)} = ['CANARY']\ncaps.c.login([{', '.join(names)}])"
    assert [*sensitive_values(code, {}, [cap.actions["login"]])].count("CANARY") == 1


def test_the_context_garbles_no_ordinary_word_of_an_error(make_runtime):
    cap = Capability("c")

    @cap.action()
    def find(n: int) -> None:
        raise CapabilityError("no such product, said k3y!") from KeyError()

    context = {"env": "prod", "key": "k3y!", "words": "must be int", "document": "line\n" * 1_000_000}
    with make_runtime([cap], policy=EVERYTHING).session(context=context) as session:
        assert session.run("caps.c.find(1)").error.message == "no such product, said [redacted]"
        assert "must be int" in session.run("caps.c.find('x')").error.message
