"""A snippet's last value, for a person to read."""

import json

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime.service.routes.common import Seen, api_router, reply
from coderuntime.service.shown_values import shown_value

router = api_router()


class Table(BaseModel):
    columns: list[str]
    index_columns: int = Field(description="How many of the first columns are the index.")
    rows: list[list[str]]
    total_rows: int
    total_columns: int = Field(description="Without those of the index.")


class Value(BaseModel):
    text: str | None = Field(description="As Python writes it. Null if the task has no value.")
    table: Table | None = Field(description="The first rows and columns of a DataFrame or Series.")


@router.get("/tasks/{task_id}/value", response_model=Value)
def get_value(access: Seen, task_id: str) -> Response:
    """`result.value`, in a form to show."""
    result = json.loads(access.task(task_id).result or "{}")
    return reply(shown_value(result.get("value"), result.get("value_repr", "")))
