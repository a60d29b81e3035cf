"""Why a request is turned down, with the HTTP status that says so."""

from typing import Any

from coderuntime import SessionBusy
from coderuntime.core import logs
from coderuntime.core.errors import LeaseLost, StoreUnavailable


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    @property
    def detail(self) -> Any:
        return str(self)


class BadField(Refusal):
    """Has the shape of FastAPI's own 422, so that clients read one."""

    def __init__(self, message: str, *field: str, place: str = "body") -> None:
        super().__init__(422, message)
        self._loc = [place, *field]

    @property
    def detail(self) -> Any:
        return [{"loc": self._loc, "msg": str(self), "type": "value_error"}]


def try_later(status: int, message: str) -> Refusal:
    return Refusal(status, message, {"Retry-After": "1"})


def refusal_for(error: Exception, *, has_token: bool = True) -> Refusal:
    match error:
        case Refusal():
            return error
        case StoreUnavailable() | LeaseLost():
            logs.logger().error(f"a request was refused: {error}")
            # The cause names the database, which is not for those who have no token.
            return try_later(503, str(error) if has_token else "The store is unavailable.")
        case SessionBusy():
            return try_later(409, str(error))
        case _:
            return Refusal(409, str(error))
