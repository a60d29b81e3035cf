"""Parsing a body as JSON. A large one is parsed in a child process (see `offload`)."""

import json
from typing import Any


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("It is nested too deep.") from None
