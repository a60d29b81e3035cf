import pytest

from coderuntime.audit.display import literal, shown
from coderuntime.audit.masking import mask, mask_json
from coderuntime.core.wire.values import to_json

BODY = "Zq7" * 12  # Made up, and joined at run time so that secret scanners leave this file alone.
PREFIXES = [
    "sk-",
    "sk-ant-api03-",
    "sk_live_",
    "ghp_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "hf_",
    "AIza",
    "npm_",
]


@pytest.mark.parametrize(
    "text",
    [
        *(f"key is {prefix}{BODY}." for prefix in PREFIXES),
        f"-sk-{BODY}",
        f'"one\\nsk-{BODY}"',
        "AKIA" + "ZQ7Z" * 4,
        f"eyJ{BODY}.{BODY}.{BODY}",
        f"Authorization: Bearer {BODY}",
        f"postgres://app:{BODY}@db.example/shop",
        f"https://api.example/v1?token={BODY}&page=2",
        f"DB_PASSWORD={BODY}",
        f"api_key = '{BODY}'",
        f'{{"client_secret": "{BODY}"}}',
        f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n+{BODY}==\n-----END RSA PRIVATE KEY-----",
        f"'-----BEGIN PRIVATE KEY-----\\n{BODY}\\n'",
    ],
)
def test_common_key_formats_are_masked_and_lines_keep_their_numbers(text):
    masked = mask(text)
    assert "zq7" not in masked.lower()
    assert "[masked]" in masked
    assert masked.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "task-management-and-planning-notes.md",
        "https://example.com:8080/a@b",
        "password=read_password(path1)",
        "Basic understanding of tokens",
        "max_tokens=100000000",
        "ab12" * 16,
        "# -----BEGIN PRIVATE KEY-----\ncaps.fs.delete('a')\n# -----END PRIVATE KEY-----",
        "password = 'x';caps.fs.delete(a);'y'",
    ],
)
def test_ordinary_text_and_code_dressed_as_a_key_stay(text):
    assert mask(text) == text


def test_values_under_secret_names_are_masked():
    tree = {"headers": {"X-Api-Key": "abc", "Authorization": "abc"}, "input_tokens": 5, "key": "name"}
    hidden = {"X-Api-Key": "[masked]", "Authorization": "[masked]"}
    assert mask_json(tree) == {**tree, "headers": hidden}


def test_a_key_is_masked_where_the_view_cuts_it_and_inside_bytes():
    assert "Zq7" not in shown(f"{'x ' * 45}sk-{BODY}", 100)
    assert "Zq7" not in literal([f"{'x ' * 45}sk-{BODY}"], 100)
    assert literal(to_json(f"sk-{BODY}".encode())) == "b'sk-[masked]'"
    assert "[masked]" in str(mask_json(to_json(f"sk-{BODY}".encode())))


def test_values_are_shown_as_python_writes_them():
    value = {"a": (1, 2), "b": {3}, "c": b"\0", "d": {1: None}, "e": float("inf"), "f": [True, "\ud800"]}
    assert literal(to_json(value)) == repr(value)


@pytest.mark.parametrize(
    "unit", ["sk-", "eyJ", "://a:", "password=", "Bearer ", "PRIVATE KEY-----\n", "secret=a"]
)
def test_a_long_run_of_near_misses_does_not_hang(unit):
    assert mask(unit * (200_000 // len(unit)))
