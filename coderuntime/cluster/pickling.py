"""What goes between the pool and its actors. Both are hosts, which trust each other; no worker's bytes
are ever unpickled."""

import pickle
from typing import Any

from ray import cloudpickle

from coderuntime import ConfigError


def pack(value: object, advice: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise ConfigError(f"This can't be sent to a Ray node: {error}. {advice}") from None


def request(*function_and_arguments: object) -> bytes:
    return pack(function_and_arguments, "Give plain values, and make connections and locks in make_runtime.")


def unpack(outcome: bytes) -> Any:
    value, error = pickle.loads(outcome)
    if error is not None:
        raise error
    return value
