"""Why a request is turned down, with the HTTP status that says so."""

from typing import Any


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    @property
    def detail(self) -> Any:
        return str(self)


class BadField(Refusal):
    """Has the shape of FastAPI's own 422, so that clients read one."""

    def __init__(self, message: str, *field: str) -> None:
        super().__init__(422, message)
        self._field = field

    @property
    def detail(self) -> Any:
        return [{"loc": ["body", *self._field], "msg": str(self), "type": "value_error"}]


def try_later(status: int, message: str) -> Refusal:
    return Refusal(status, message, {"Retry-After": "1"})
