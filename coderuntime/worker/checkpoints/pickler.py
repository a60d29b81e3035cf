"""cloudpickle, for a whole session and not for a function that is sent away."""

import io
import operator
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle

from coderuntime.worker.caps import Action, Capability
from coderuntime.worker.checkpoints import definitions, objects, sets
from coderuntime.worker.checkpoints.definitions import Call
from coderuntime.worker.checkpoints.known import Known
from coderuntime.worker.checkpoints.settings import Refilled, reduce_content
from coderuntime.worker.contents import Content
from coderuntime.worker.refusals import is_own

Reducer = Callable[[Any], Any]

_SCALARS = frozenset({type(None), bool, float, int, str})


class Sink(Protocol):
    def write(self, data: Any, /) -> object: ...


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Several dumps share one memo. After one fails, it is of no more use."""

    def __init__(self, sink: Sink, known: Known) -> None:
        self.sets: dict[int, Any] = {}
        self.files: set[str] = set()
        """Those that the saved code was compiled from."""
        self.names = names = dict[int, Any](known.names())
        names.update({id(vars(module)): Call(vars, module) for module in known.own_modules()})
        self._caps = known.find(("", "caps"))
        self._reducers: dict[type, Reducer] = {}
        self._frames_open = 0
        self._columns: dict[int, Any] = {}
        met, name_of = self.sets, names.get

        def persistent_id(value: Any) -> Any:  # This runs for each number and string, so it does no more.
            if (kind := type(value)) in _SCALARS:
                return None
            if issubclass(kind, (set, frozenset)):
                sets.check(value)
                met[id(value)] = value
            return name_of(id(value))

        self._persistent_id = persistent_id
        super().__init__(sink, pickle.HIGHEST_PROTOCOL)

    @property
    def persistent_id(self) -> Callable[[Any], Any]:
        return self._persistent_id

    def reducer_override(self, value: Any) -> Any:
        if (reducer := self._reducers.get(kind := type(value))) is None:
            reducer = self._reducers[kind] = self._reducer_for(kind)
        return reducer(value)

    def _reducer_for(self, kind: type) -> Reducer:
        ours: dict[type, Reducer] = {
            Action: self._proxy,
            Capability: self._proxy,
            CellType: definitions.reduce_cell,
            CodeType: self._code,
            Content: reduce_content,
            Refilled: reduce_content,
            FunctionType: self._function,
            ModuleType: self._module,
            _FrameEnd: self._end_frame,
        }
        name = f"{kind.__module__}.{kind.__name__}"
        if found := ours.get(kind) or objects.REDUCERS.get(kind) or objects.BY_NAME.get(name):
            return found
        if issubclass(kind, type):
            return self._class
        if name == "numpy.ndarray":
            return lambda array: NotImplemented if self._frames_open else objects.array(array)
        if name in ("pandas.DataFrame", "pandas.Series"):
            return self._frame
        if (not self._place_of(kind) or definitions.fails_to_load(kind)) and definitions.has_plain_state(
            kind
        ):
            return definitions.reduce_instance
        if issubclass(kind, io.IOBase) and not is_own(sys.modules.get(kind.__module__)):
            return objects.file
        return lambda value: NotImplemented

    def _place_of(self, value: Any) -> tuple[str, str] | None:
        """The installed module that has a class or function, and its name there."""
        module, name = value.__module__, value.__qualname__
        if module not in sys.modules or is_own(sys.modules[module]):
            return None
        try:
            if operator.attrgetter(name)(sys.modules[module]) is value:
                return module, name
        except AttributeError:
            pass
        return next(((module, key) for key, each in vars(sys.modules[module]).items() if each is value), None)

    def _by_place(self, value: Any) -> Any:
        if (place := self._place_of(value)) is None:
            return None
        return (
            NotImplemented if place[1] == value.__qualname__ else (getattr, (sys.modules[place[0]], place[1]))
        )

    def _class(self, cls: type) -> Any:
        if cls.__module__ == "builtins" and not definitions.is_written_in_python(cls):
            return super().reducer_override(cls)
        if (reduced := self._by_place(cls)) is not None:
            return reduced
        # From Python 3.12, the functions behind annotations and type parameters hold this very dict.
        self.names[id(definitions.attributes_of(cls))] = Call(definitions.attributes_of, cls)
        return definitions.reduce_class(cls)

    def _function(self, function: FunctionType) -> Any:
        if (reduced := self._by_place(function)) is not None:
            return reduced
        scope: Any = function.__globals__
        if getattr(module := sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope:
            scope = Call(vars, module)
        return definitions.reduce_function(function, scope)

    def _code(self, code: CodeType) -> Any:
        self.files.add(code.co_filename)
        return definitions.reduce_code(code)

    def _module(self, module: ModuleType) -> Any:
        if sys.modules.get(name := module.__name__) is module and not is_own(module):
            return import_module, (name,)
        self.names.setdefault(id(vars(module)), Call(vars, module))
        return definitions.then(_module, (name, sys.modules.get(name) is module), _fill, dict(vars(module)))

    def _proxy(self, proxy: Action | Capability) -> Any:
        return operator.attrgetter(proxy.__name__), (self._caps,)

    def _frame(self, frame: Any) -> Any:
        self._frames_open += 1
        return objects.frame(frame, self._columns, _FrameEnd(int))

    def _end_frame(self, end: Call) -> Any:
        self._frames_open -= 1
        return NotImplemented


class _FrameEnd(Call):
    pass


def _module(name: str, registered: bool) -> ModuleType:
    module = ModuleType(name)
    if registered:
        sys.modules[name] = module
    return module


def _fill(module: ModuleType, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, known: Known) -> None:
        super().__init__(file)
        self._find = known.find

    def persistent_load(self, name: Any) -> Any:
        return self._find(name) if type(name) is tuple else name
