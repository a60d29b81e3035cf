import pytest

from coderuntime.agent.markup import CutOff, Tag, python_blocks, split_reasoning, tool_tags

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
REPORT = 'text = """\n```\nshown\n```\n"""\n'


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("First:\n```python\na\n```\nthen\n```py\nb\n```", ["a\n", "b\n"]),
        ("```Python\r\na\r\n```\r\n", ["a\n"]),
        ("1. Run:\n   ```python\n   a\n   ```", ["   a\n"]),
        ("I will run it: ```python\na\n```", ["a\n"]),
        ("```python\nprint(1)```", ["print(1)"]),
        (f"```python\n{REPORT}```", [REPORT]),
        ("```python\nx = '\"\"\"'  # '''\n```", ["x = '\"\"\"'  # '''\n"]),
        ("```\na\n```\n```bash\nrm x\n```\n```text\nopen", []),
        ("````markdown\n```python\na\n```\n````", []),
        ("Write `caps.fs.delete('x')`, or ```python x``` inline.", []),
    ],
)
def test_only_blocks_marked_as_python_are_code(text, blocks):
    assert python_blocks(text)[0] == blocks


@pytest.mark.parametrize("text", ["```python\na", "```python", "```python\na\n```\n```python\nb\n``"])
def test_an_open_block_is_cut_off(text):
    with pytest.raises(CutOff):
        python_blocks(text)


def test_tags_are_read_in_order():
    assert tool_tags(f"I will look.\n{CALL}{CALL}\n") == [Tag("f", {"a": 1})] * 2


def test_a_closing_tag_inside_an_argument_is_text():
    text = '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\n"}}</tool_call>'
    assert tool_tags(text) == [Tag("f", {"a": "</tool_call>\n"})]


def test_qwen_coder_elements_keep_their_text():
    text = "<tool_call>\n<function=f>\n<parameter=a>\n  x\ny\n</parameter>\n</function>\n</tool_call>"
    assert tool_tags(text) == [Tag("f", {"a": "  x\ny"}, textual=True)]


@pytest.mark.parametrize(
    "text",
    [
        f"For example:\n```\n{CALL}\n```",
        'Write `<tool_call>{"name": "f", "arguments": {}}</tool_call>`',
        'I could send <tool_call>{"name": "f", "arguments": {}}</tool_call> but I will not.',
        "The <tool_call> tag starts a call.",
        '{"name": "f", "arguments": {}}',
    ],
)
def test_a_tag_that_is_only_mentioned_is_no_call(text):
    assert tool_tags(text) == []


def test_an_open_tag_is_cut_off_even_if_its_json_is_whole():
    with pytest.raises(CutOff):
        tool_tags(CALL.removesuffix("</tool_call>"))


@pytest.mark.parametrize(
    "body", ['{"arguments": {}}', '{"name": "f", "arguments": [1]}', "<function=f><parameter=a>1</function>"]
)
def test_a_broken_tag_carries_its_problem(body):
    [tag] = tool_tags(f"<tool_call>{body}</tool_call>")
    assert tag.problem


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>{CALL}</think>\nHi", (CALL, "Hi")),
        (f"<think>\n{CALL}", (CALL, "")),
        ("hm\n</think>\n\nHi", ("hm", "Hi")),
        ("It ends with </think> always.", ("", "It ends with </think> always.")),
    ],
)
def test_reasoning_is_set_apart(text, parts):
    assert split_reasoning(text) == parts
