"""A pattern in a policy or an annotation matches what it does in `re`."""

import random
import re
import sys
from types import SimpleNamespace

import pytest

from coderuntime import Capability, Policy, Runtime
from coderuntime.core.binding import re_dialect
from coderuntime.core.binding.effort import Effort
from coderuntime.core.binding.patterns import compiled

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# Letters with odd cases, marks, digits and spaces, and some that are new in Unicode 15 and 16.
LETTERS = (
    "aiIkKsS_1 \n{:[]\u0131\u0130\u017f\u212a\xdf\u1e9e\u03c3\u03c2\u0345\u03b9\u01c5\xb5\u0301\xb2\u0663"
)
LETTERS += "\x1c\x85\u200d\ua7cb\u0264\U00011f50\U00031350\U00010400\U00010428\ud800\U000e0100"
ATOMS = r". \w \W \d \D \s \S [a-z] [^a-z] [^\W\d] [\W_] [^\s\S] [\w-] [[:alpha:]] [a&&i] [^k] a{e} { "
ATOMS += r"i I k s ss \u0130 \u0131 \xdf \u03c3 \u0345 \u0264 \U00010400 [\u0100-\u0200] \n"
EDGES = r"^ $ \A \Z \b \B (?<=\w) (?<![a-z]) (?!) (?#[)"
GROUPS = "( (?: (?i: (?-i: (?s: (?m: (?x: (?= (?! (?>"


def pattern_from(rng, depth=2):
    parts = []
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.3:
            branches = "|".join(pattern_from(rng, depth - 1) for _ in range(rng.randint(1, 2)))
            parts.append(f"{rng.choice(GROUPS.split())}{branches}){rng.choice(['', '', '?', '+'])}")
        elif rng.random() < 0.25:
            parts.append(rng.choice(EDGES.split()))
        else:
            parts.append(rng.choice(ATOMS.split()) + rng.choice(["", "", "", "*", "+?", "{,2}", "{2}", "*+"]))
    return "".join(parts)


def differences(pattern, texts):
    return [text for text in texts if Effort().search(pattern, text) != bool(re.search(pattern, text))]


def test_generated_patterns_match_as_in_re():
    rng = random.Random(1)
    for _ in range(150):
        pattern = rng.choice(["", "(?i)", "(?i)", "(?ai)", "(?ms)"]) + pattern_from(rng)
        texts = ["", *LETTERS, *("".join(rng.choices(LETTERS, k=rng.randint(2, 4))) for _ in range(40))]
        assert not differences(pattern, texts), pattern


@pytest.mark.parametrize(
    "pattern",
    [r"^(?a:\w)\w", r"(?a)^(?u:\w)\W", r"(?x: \w # [" + "\n)$", r"(?P<x>\w)(?P=x)", r"^(a)?(?(1)\d|\s)"],
)
def test_so_do_scoped_flags_and_references(pattern):
    assert not differences(pattern, [first + second for first in LETTERS for second in LETTERS])


def test_a_deny_in_any_case_takes_the_turkish_letters(tmp_path):
    users, added = Capability("users"), []

    @users.action(effect="write")
    def add(name: str) -> None:
        added.append(name)

    deny = {"decision": "deny", "calls": "users.add", "args": {"name": {"pattern": "(?i)admin"}}}
    policy = Policy(allow=["*"], rules=[deny])
    with Runtime([users], policy=policy, audit=tmp_path) as runtime, runtime.session() as session:
        for name in ("Admin", "adm\u0131n", "ADM\u0130N"):
            assert session.call("users.add", {"name": name}).error.kind == "denied"
        assert session.call("users.add", {"name": "ada"}).ok and added == ["ada"]


@pytest.mark.parametrize("kind", ["AT", "NEW"])
def test_what_a_newer_python_adds_to_patterns_refuses_the_call(tmp_path, monkeypatch, kind):
    def parse(pattern):
        tree = re._parser.parse("")
        tree.append((SimpleNamespace(name=kind), SimpleNamespace(name="AT_NEW")))
        return tree

    users, added = Capability("users"), []
    users.action(name="add", effect="write")(lambda name: added.append(name))
    monkeypatch.setattr(
        re_dialect, "_parser", SimpleNamespace(parse=parse, CATEGORY_WORD=re._parser.CATEGORY_WORD)
    )
    deny = {"decision": "deny", "calls": "users.add", "args": {"name": {"pattern": f"some {kind}"}}}
    with Runtime([users], policy=Policy(allow=["*"], rules=[deny]), audit=tmp_path) as runtime:
        assert runtime.run("caps.users.add('a')").error.kind == "denied" and not added


def test_a_corrected_set_has_each_character_that_re_has():
    every = "".join(map(chr, range(sys.maxunicode + 1)))
    assert compiled(r"[\w\s]+", False).findall(every) == re.findall(r"[\w\s]+", every)
