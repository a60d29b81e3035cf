"""Everything that the agent says to a model. The system prompt is paid for on every request."""

import json
import reprlib
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from coderuntime.agent.outcome import CheckResult

RUN_PYTHON = {
    "name": "run_python",
    "description": "Run Python.",
    "parameters": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
}

_ANSWER = "When the task is done, reply with the answer alone."
CODE = f"Do the task by calling run_python. {_ANSWER}"
CODE_OR_FENCED = f"Do the task by calling run_python (or end a reply with a ```python block). {_ANSWER}"
FORCED = "Do the task by calling run_python. When it is done, call __finish__(answer) in code."
FENCED = (
    "Do the task by writing Python in a ```python block. It is run, and you are shown what it prints. "
    "When the task is done, reply with the answer alone, with no code."
)
# Said after the task, because a small model overlooks it in the system prompt and invents an answer.
_BEGIN = "Begin with a ```python block that uses caps and prints what you need. Write no explanation."
JSON = f"Do the task by calling the tools. {_ANSWER}"
TAGS = """Do the task by calling these tools:
<tools>
{tools}
</tools>
Write each call as follows, then wait for its <tool_response>:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
When the task is done, reply with the answer alone."""

CUT_OFF = "Your reply was cut off, so nothing in it was run. Send it again, whole and shorter."
EMPTY = "Your reply was empty. Take the next step, or give the answer."
REFUSED = "Your reply was stopped as a refusal, so nothing in it was run."
REPEATED = "You have done exactly this before, with the same result. Do something else, or give the answer."
REDACTED = "Not run: the session was interrupted, and the log keeps only a redacted copy. Send it again."
NO_CODE = 'Not run: run_python takes {"code": "<Python source>"}.'
IMAGES_DROPPED = "[Its images were removed to save room. Show them again if you need them.]"
IMAGES_REFUSED = "[You can't see its images: the model's server refused them. Print what you need to know.]"
COMPACTED = "\n[The rest of this old output was removed to make room.]"


def output(text: str, error: bool, last: bool) -> str:
    """An observation of fenced code, which a model would otherwise take for the user's words.

    The last of a reply says what to do next: without that, a small model sends the same code again.
    """
    if error:
        told, then = "The code failed:", "Reply with different code that avoids this error."
    else:
        told, then = "The code ran. Its output:", "If that is enough, answer in plain text, with no code."
    return f"{told}\n{text}\n\n{then}" if last else f"{told}\n{text}"


def unreadable(why: str) -> str:
    return f"Not run: the call's arguments can't be read, as {why}. Send the whole call again."


def unknown_tool(name: str) -> str:
    return f"Not run: there is no tool {name[:100]!r}. Call run_python, and use caps in the code."


def checks_failed(checks: Sequence[CheckResult]) -> str:
    failures = "\n".join(f"Check `{check.name}` failed. {check.detail}".strip() for check in checks)
    return f"{failures}\nThe task is not done. Put this right, then answer again."


def answer_text(value: Any) -> str:
    """What a snippet gave `__finish__`, as an answer."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)


def opening(task: str, inputs: Mapping[str, Any], fenced: bool) -> str:
    """The task, and a glimpse of each input. The values themselves stay in the sandbox."""
    lines = [f"{name}: {_glimpse(value)}" for name, value in inputs.items()]
    variables = "\n".join(["These Python variables are already set:", *lines]) if lines else ""
    return "\n\n".join(filter(None, [task, variables, _BEGIN if fenced else ""]))


def _glimpse(value: Any) -> str:
    short = reprlib.Repr()
    short.maxlevel, short.maxlist, short.maxtuple, short.maxdict = 3, 2, 2, 8
    short.maxstring = short.maxother = 160
    if shape := getattr(value, "shape", None):
        size = f" of shape {shape}"
    else:
        size = f" of length {len(value)}" if isinstance(value, Sized) else ""
    return f"{type(value).__name__}{size}, {short.repr(value)[:400]}"
