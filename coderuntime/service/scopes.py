"""Which tasks and sessions someone may know of, as a condition that every query for them carries."""

from dataclasses import dataclass

SINGLE = ""
"""The client that holds CODERUNTIME_TOKEN, to which all tasks of an older store belong."""


@dataclass(frozen=True, slots=True)
class Scope:
    client: str | None = None
    marks: tuple[tuple[str, ...], ...] = ()
    """A session must have one of each group in its `marks`. labels.py makes them."""

    def condition(self, owner: str = "s") -> tuple[str, list[str]]:
        """SQL and its values, for a query with `sessions s`. Name the tasks' alias to use their indexes."""
        tests, values = ([], []) if self.client is None else ([f"{owner}.client = ?"], [self.client])
        for group in self.marks:
            tests.append(f"({' OR '.join(['s.marks LIKE ?'] * len(group)) or '1 = 0'})")
            values += [f"%{mark}%" for mark in group]
        return " AND ".join(tests) or "1 = 1", values


EVERYTHING = Scope()
