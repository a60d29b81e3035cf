"""What a snippet holds in place of an object that stays in the host."""

from dataclasses import dataclass
from typing import NoReturn


@dataclass(frozen=True, slots=True)
class Handle:
    """It is no text, so code that takes it for the object fails, and can't count its name instead."""

    name: str

    def __repr__(self) -> str:
        return f"<{self.name}: pass it to a tool or to final_answer>"

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self.name} can't cross the sandbox. You can only pass it to a tool or final_answer."
        )

    __iter__ = __len__ = __getitem__ = __call__ = _refuse
