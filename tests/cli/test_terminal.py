import json

from command_line import Terminal

CTRL_C, CTRL_D = "\x03", "\x04"
ASKING = ["--root", ".", "--allow", "fs.read", "--ask", "fs.write", "--audit", "logs"]
GREETER = """
from coderuntime import Capability
greeter = Capability("greeter")

@greeter.action
def greet(name: str) -> str:
    return "{} " + name
"""


def records(folder, event):
    (log,) = (folder / "logs").glob("*.jsonl")
    return [each for each in map(json.loads, log.read_text().splitlines()) if each["event"] == event]


def test_a_question_shows_the_line_and_the_diff_as_text_and_only_a_yes_allows(tmp_path):
    (tmp_path / "a").write_text("old\n")
    code = "caps.fs.write('a', '\\x1b[2Jnew\\n' + 'more\\n' * 60 + 'last\\n')\ncaps.fs.write('b\\u202e', '')"
    with Terminal(tmp_path, "run", "-c", code, *ASKING) as terminal:
        for text in (
            "fs.write on a",
            "line 1: caps.fs.write('a'",
            "| -old",
            "| +\\x1b[2Jnew",
            "view it all]",
        ):
            terminal.expect(text)
        terminal.type("v\n")
        terminal.expect("| +last")
        terminal.expect("Allow?")
        assert (tmp_path / "a").read_text() == "old\n"
        terminal.type("y\n")
        terminal.expect("fs.write on b\\u202e")
        terminal.expect("Allow?")
        terminal.type("\n")
        assert terminal.wait() == 1
    assert not {"\x1b", "\u202e"} & set(terminal.screen)
    assert (tmp_path / "a").read_text().endswith("last\n")
    assert not (tmp_path / "b\u202e").exists()
    answers = [(each["approved"], each["channel"]) for each in records(tmp_path, "approval.decision")]
    assert answers == [(True, "terminal"), (False, "terminal")]


def test_ctrl_c_at_a_question_cancels_the_run(tmp_path):
    code = "try: caps.fs.write('a', '')\nexcept BaseException: pass\nwhile True: pass"
    with Terminal(tmp_path, "run", "-c", code, *ASKING) as terminal:
        terminal.expect("Allow?")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
    assert not (tmp_path / "a").exists()
    assert records(tmp_path, "run.end")[0]["error"]["kind"] == "cancelled"
    assert records(tmp_path, "session.end")


def test_the_repl_keeps_variables_through_ctrl_c_and_reloads_a_changed_capability(tmp_path):
    source = tmp_path / "greeter.py"
    source.write_text(GREETER.format("Hello"))
    with Terminal(tmp_path, "repl", "--capability", "greeter.py", "--ask", "greeter.*") as terminal:

        def enter(text):
            terminal.expect(">>> ")
            terminal.type(text)

        def greet(expected):
            enter("greet()\n")
            terminal.expect("name = 'Oslo'")
            terminal.expect("Allow?")
            terminal.type("y\n")
            terminal.expect(expected)

        enter("def greet():\n  return caps.greeter.greet('Oslo')\n\n")
        greet("'Hello Oslo'")
        enter("import time; print('a' + 'sleep', flush=True); time.sleep(50)\n")
        terminal.expect("asleep")
        terminal.type(CTRL_C)
        source.write_text("def broken(:")
        greet("'Hello Oslo'")
        assert "Not reloaded" in terminal.screen
        source.write_text(GREETER.format("Hei"))
        greet("'Hei Oslo'")
        enter(CTRL_D)
        assert terminal.wait() == 0
