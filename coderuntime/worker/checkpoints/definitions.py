"""Functions and classes that a session defined, rebuilt exactly and without running their bodies.

cloudpickle is made for sending a function away: it copies the globals and cells that the function uses, drops
its file name and a class's slots, and runs metaclasses again. A session needs all of those as they were.
"""

import abc
import ctypes
import gc
import marshal
from collections.abc import Iterator
from enum import Enum
from importlib.util import MAGIC_NUMBER
from pickle import PicklingError, UnpicklingError
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from coderuntime.worker.checkpoints import sets

Reduced = tuple[Any, ...]

_IMMUTABLE, _HEAP = 1 << 8, 1 << 9  # Flags of a type.
_METHODS = (FunctionType, classmethod, staticmethod, property)
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")
_VALUES: tuple[Any, ...] = (int, float, str, bytes, tuple)
_FUNCTION = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Call:
    """Pickled, it is a call at that point of the loading."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Reduced:
        return self._reduced


def then(make: Any, args: tuple[Any, ...], fill: Any, state: Any) -> Reduced:
    """Make an object, and later `fill(it, state)`. Only the state may refer back to the object."""
    return make, args, state, None, None, fill


def reduce_code(code: CodeType) -> Reduced:
    return _code, (MAGIC_NUMBER, marshal.dumps(code), [sets.layout_of(each) for each in _constant_sets(code)])


def _code(magic: bytes, data: bytes, layouts: list[sets.Layout | None]) -> CodeType:
    if magic != MAGIC_NUMBER:
        raise UnpicklingError("it holds functions that another version of Python compiled")
    code: CodeType = marshal.loads(data)
    for members, layout in zip(_constant_sets(code), layouts, strict=True):
        sets.lay_out(members, layout)
    return code


def _constant_sets(code: CodeType) -> Iterator[frozenset[Any]]:
    for constant in code.co_consts:
        if type(constant) is frozenset:
            yield constant
        elif type(constant) is CodeType:
            yield from _constant_sets(constant)


def reduce_cell(cell: CellType) -> Reduced:
    try:
        return then(_cell, (), _set_all, {"cell_contents": cell.cell_contents})
    except ValueError:
        return _cell, ()


def _cell() -> CellType:
    return CellType()


def reduce_function(function: Any, scope: Any) -> Reduced:
    """`scope` stands for its globals."""
    lazy = getattr(function, "__annotate__", None)
    names = (*_FUNCTION, "__dict__", "__annotate__" if lazy else "__annotations__", "__type_params__")
    state = {name: getattr(function, name) for name in names if hasattr(function, name)}
    args = function.__code__, scope, function.__builtins__, function.__closure__
    return then(_function, args, _set_all, state)


def _function(code: CodeType, scope: dict[str, Any], builtins: Any, cells: Any) -> FunctionType:
    scope.setdefault("__builtins__", builtins)  # It may be still empty, and a function looks only once.
    return FunctionType(code, scope, None, None, cells)


def _set_all(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def attributes_of(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`."""
    found: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return found


def is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP and type(vars(cls).get("__new__")) is not type(len)


def reduce_class(cls: type) -> Reduced:
    if not is_written_in_python(cls) or _native_base(type(cls)) is not type:
        raise PicklingError(f"the class {cls.__name__} is made by native code")
    made = [name for name, value in vars(cls).items() if _comes_with(cls, value)]
    attributes = {name: value for name, value in vars(cls).items() if name not in (*made, "_abc_impl")}
    first = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if "__slots__" in attributes:
        first["__slots__"] = attributes["__slots__"]
    # An instance among the other attributes may need the methods, if only `__hash__`, as it is loaded.
    methods = {name: value for name, value in attributes.items() if isinstance(value, _METHODS)}
    registered = [each() for each in abc._get_dump(cls)[0]] if "_abc_impl" in vars(cls) else []  # type: ignore[attr-defined]
    state = Call(_fill_class, cls, (None, methods, [], [])), attributes, registered, [*vars(cls)]
    return then(_class, (type(cls), cls.__name__, cls.__bases__, first), _fill_class, state)


def _comes_with(cls: type, value: Any) -> bool:
    """From Python 3.15, all classes share the descriptors of `__dict__` and `__weakref__`."""
    return type(value) in (MemberDescriptorType, GetSetDescriptorType) and value.__objclass__ in (cls, object)


def _class(meta: type, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    """Neither the metaclass nor a base hears of it: what they did the first time is in the checkpoint."""
    base = next((each for each in bases if not each.__flags__ & _IMMUTABLE), None)
    hook = base and vars(base).get("__init_subclass__")
    if base is not None:
        type.__setattr__(base, "__init_subclass__", staticmethod(lambda: None))
    try:
        cls: type = type.__new__(meta, name, bases, attributes)
    finally:
        if base is not None and hook:
            type.__setattr__(base, "__init_subclass__", hook)
        elif base is not None:
            type.__delattr__(base, "__init_subclass__")
    if isinstance(cls, abc.ABCMeta):
        abc._abc_init(cls)  # type: ignore[attr-defined]
    return cls


def _fill_class(cls: Any, state: tuple[Any, dict[str, Any], list[Any], list[str]]) -> None:
    _, attributes, registered, order = state
    own = attributes_of(cls)
    for name, value in attributes.items():
        if name in ("__dict__", "__name__", "__qualname__", "__class__") or not name.startswith("__"):
            own[name] = value  # The metaclass may have a property of that name.
        else:
            type.__setattr__(cls, name, value)
    for name in order:
        own[name] = own.pop(name) if name in own else attributes[name]
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
    for each in filter(None, registered):
        abc.ABCMeta.register(cls, each)


def has_plain_state(cls: type) -> bool:
    """Whether `reduce_instance` fits, and pickle's own way would run code that is not meant for loading."""
    if issubclass(cls, Enum):
        return _native_base(cls) in (object, *_VALUES)
    written = [vars(each) for each in cls.__mro__ if each.__flags__ & _HEAP]
    if any(name in each for each in written for name in _HOOKS):
        return False
    if (base := _native_base(cls)) is object:
        return any(name in each for each in written for name in ("__new__", "__getattr__", "__setattr__"))
    return base in (dict, list, *_VALUES) or (
        issubclass(base, BaseException) and base.__init__ is not OSError.__init__
    )


def fails_to_load(cls: type) -> bool:
    """Pickle calls `__new__` with no arguments, and looks for `__setstate__` on an object that is empty."""
    if issubclass(cls, Enum) or _native_base(cls) is not object:
        return False
    new: Any = cls.__new__
    wants_more = type(new) is FunctionType and new.__code__.co_argcount - len(new.__defaults__ or ()) > 1
    return wants_more or any("__getattr__" in vars(each) for each in cls.__mro__)


def _native_base(cls: type) -> Any:
    """The nearest class that is written in C."""
    return next(each for each in cls.__mro__ if not is_written_in_python(each))


def reduce_instance(value: Any) -> Reduced:
    base = _native_base(cls := type(value))
    state = object.__getstate__(value) if base is object else _attributes(value)
    attributes, slots = state if type(state) is tuple else (state, {})
    args, contents = (), None
    if base in _VALUES:
        args = base.__getnewargs__(value)
    elif base in (dict, list):
        contents = [*dict.items(value)] if base is dict else list.copy(value)
    elif base is not object:
        _, args, *_ = base.__reduce__(value)
        contents, slots = args, {**slots, **causes_of(value)}
    return then(_instance, (base, cls, args), _fill_instance, (base, contents, attributes or {}, slots))


def causes_of(error: BaseException) -> dict[str, Any]:
    return {name: getattr(error, name) for name in ("__cause__", "__context__", "__suppress_context__")}


def _attributes(value: Any) -> tuple[Any, dict[str, Any]]:
    slots = {}
    for cls in (each for each in type(value).__mro__ if each.__flags__ & _HEAP):
        for name, slot in vars(cls).items():
            if type(slot) is MemberDescriptorType and hasattr(value, name):
                slots[name] = slot.__get__(value)
    return (object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None), slots


def _instance(base: Any, cls: type, args: tuple[Any, ...]) -> Any:
    return base.__new__(cls, *args)


def _fill_instance(value: Any, state: tuple[Any, Any, dict[str, Any], dict[str, Any]]) -> None:
    base, contents, attributes, slots = state
    if contents is not None:
        base.__init__(value, *(contents if isinstance(value, BaseException) else [contents]))
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, each in slots.items():
        base.__setattr__(value, name, each)
