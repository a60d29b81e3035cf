"""Notice when a run may have used something that the tape lacks, so that its replay could differ.

The host then takes a checkpoint. This goes by the words of the code that ran, so it is quick, and it can miss
a source. Where no checkpoint was taken, a `Review` of the replay names what may differ.
"""

from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.core.wire import frames
from coderuntime.worker import allowlist, sources
from coderuntime.worker.reach import ATOMS, Reach
from coderuntime.worker.review import Review
from coderuntime.worker.sources import BUILD_SET, FAMILIAR, WORDS

_QUERIED = ("duckdb", "polars", "sqlite3")
_PLAIN = ATOMS | {dict, list}
_UNCHANGING = tuple(ATOMS)
_MOST_NAMED = _NAME_CHARS = 100


class Doubts:
    def __init__(self, variables: dict[str, Any], views: dict[str, Any]) -> None:
        self._variables, self._views, self._empty = variables, views, len(variables)
        self.code: CodeType | None = None
        """That of the run under way."""
        self.review = Review(variables, views)
        self._cause = ""
        self._doubted: set[str] = set()
        """The variables that such runs have touched since the last checkpoint."""
        self._ever: set[str] = set()
        self._had_any = False
        self._only_plain = True
        """Whether all code so far was plain. Then no list or dict can hold any that is not."""

    def settle(self, *, loaded: bool = False, unchecked: Iterable[str] = ()) -> None:
        """A checkpoint has the variables, but for those that a replay made and that it could not check."""
        self.review.keep_only(unchecked, loaded=loaded)
        self._cause, self._doubted = "", set()
        self._only_plain &= not loaded

    def ever_touched(self, name: str) -> bool:
        """A name that is no variable's is a setting's, which any run may touch."""
        return name in self._ever or (self._had_any and not name.isidentifier())

    def report(self, done: frames.Done) -> None:
        """Look at the run that has ended."""
        code, self.code = self.code, None
        if self.review.before is not None:
            self.review.end(code)
            self._tell(done)
        if code is None:
            return self._tell(done)
        done.risk = "low" if len(self._variables) > self._empty else ""
        if (
            self._cause
            or not self._is_plain(code)
            or (self._ever and not self._ever.isdisjoint(code.co_names))
        ):
            self._examine(code, done)

    def _is_plain(self, code: CodeType) -> bool:
        """A quick look, which is all that a trivial run pays for."""
        if BUILD_SET in code.co_code[::2]:
            return False
        for each in code.co_consts:
            if type(each) not in _PLAIN and not (self._only_plain and self._is_plain_constant(each)):
                return False
        return not (names := code.co_names) or (
            WORDS.isdisjoint(names)
            and self._views.keys().isdisjoint(_QUERIED)
            and _PLAIN.issuperset(map(type, map(self._variables.get, names)))
        )

    def _is_plain_constant(self, constant: Any) -> bool:
        if type(constant) is CodeType:
            return self._is_plain(constant)
        return type(constant) is tuple and _PLAIN.issuperset(map(type, constant))

    def _examine(self, code: CodeType, done: frames.Done) -> None:
        self._only_plain = False
        reach = Reach(self._variables, code)
        cause = sources.evident(reach, self._views)
        if cause or not self._doubted.isdisjoint(reach.names):
            self._cause, self._had_any = cause or self._cause, True
            self._doubted |= {name for name in self._with_aliases(reach.names) if self._holds_data(name)}
            self._ever |= self._doubted
        self._tell(done)
        threaded = not self._views.keys().isdisjoint(allowlist.NEED_NATIVE)  # Threads order their rows.
        if (
            threaded
            or sources.uses_hashes(reach)
            or not FAMILIAR.issuperset(self._views.keys() & reach.libraries)
        ):
            done.risk = "some"

    def _tell(self, done: frames.Done) -> None:
        if cause := self._cause or self.review.cause:
            names = [name for name in self._doubted | self.review.names if len(name) <= _NAME_CHARS]
            done.doubt, done.doubted = cause, sorted(names)[:_MOST_NAMED]

    def _with_aliases(self, names: set[str]) -> set[str]:
        values = (self._variables[name] for name in names & self._variables.keys())
        shared = {id(each) for each in values if not issubclass(type(each), _UNCHANGING)}
        return names | {name for name, each in self._variables.items() if id(each) in shared}

    def _holds_data(self, name: str) -> bool:
        is_plain = type(name) is str and name in self._variables and name[:2] != "__"
        return is_plain and not issubclass(type(self._variables[name]), (ModuleType, FunctionType, type))
