import pytest

from coderuntime import Capability, ConfigError


def action_of(function, **options):
    capability = Capability("shop")
    capability.action(function, name="find", **options)
    return capability.actions["find"]


def first(text: str, limit: int = 5): ...
def second(text: str, limit: int = 5, exact: bool = False): ...
def third(text: str, limit: int = 5, exact: bool = False, *, encoding: str | None = None): ...
def retyped(text: bytes, limit: str = "5", exact: bool = False): ...
def shifted(text: str, exact: bool = False, limit: int = 5): ...


def test_an_unchanged_action_keeps_its_released_fingerprint():
    assert action_of(first).fingerprint == "f6c0325469f57b0c"


def test_an_action_accepts_the_fingerprints_from_before_each_added_parameter():
    newest = action_of(third, added=["exact", "encoding"])
    assert newest.fingerprint == action_of(third).fingerprint
    assert all(newest.accepts(action_of(each).fingerprint) for each in (first, second, third))


def test_any_other_change_is_not_accepted():
    released = action_of(first).fingerprint
    assert not action_of(second).accepts(released)
    assert not action_of(retyped, added="exact").accepts(released)
    assert not action_of(second, added="exact", effect="read").accepts(released)


@pytest.mark.parametrize(
    ("function", "added", "message"),
    [
        (second, "exakt", "Did you mean 'exact'"),
        (second, "text", "Give it a default"),
        (shifted, "exact", "Put it last"),
    ],
)
def test_an_added_parameter_must_leave_earlier_calls_their_meaning(function, added, message):
    with pytest.raises(ConfigError, match=message):
        action_of(function, added=added)
