import json

import pytest

from coderuntime.agent.arguments import Unreadable, read_arguments, replayable

CODE = "print('a')\nprint(\"b\")"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps({"code": CODE}), {"code": CODE}),
        ('{"code": "a = 1\nb\t= 2"}', {"code": "a = 1\nb\t= 2"}),
        (json.dumps(json.dumps({"code": CODE})), {"code": CODE}),
        (repr({"code": CODE}), {"code": CODE}),
        ("{'code': 'a = 1\nb = \"x\"'}", {"code": 'a = 1\nb = "x"'}),
        (
            "{'on': True, 'off': None, 'text': 'True, ]', 'n': [1, ],}",
            {"on": True, "off": None, "text": "True, ]", "n": [1]},
        ),
        (r'{"code": "re.findall(r\"\d+\", s)"}', {"code": r're.findall(r"\d+", s)'}),
        (r"""{"code": "print('it\'s')"}""", {"code": r"print('it\'s')"}),
        ("", {}),
        ("null", {}),
    ],
)
def test_the_spellings_that_models_use_are_read(text, expected):
    assert read_arguments(text) == expected
    assert json.loads(replayable(text)) == expected


@pytest.mark.parametrize(
    "whole", [json.dumps({"code": CODE}), repr({"code": CODE}), json.dumps(json.dumps({"a": 1}))]
)
def test_no_prefix_of_a_call_is_mended(whole):
    for end in range(1, len(whole)):
        with pytest.raises(Unreadable):
            read_arguments(whole[:end])


@pytest.mark.parametrize(
    "text", ["[1]", "print(1)", '{"a": 1} {"a": 2}', '{"a":' * 150 + "1" + "}" * 150, "[" * 100_000]
)
def test_what_is_no_object_is_refused_and_kept_out_of_the_history(text):
    with pytest.raises(Unreadable):
        read_arguments(text)
    assert replayable(text) == "{}"


def test_valid_arguments_go_back_byte_for_byte():
    assert replayable('{ "a":1 }') == '{ "a":1 }'
