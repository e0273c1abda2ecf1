"""Plug-ins that are given as Python objects, as in a notebook, rather than as `file.py:name`.

A config holds such an object as `<python CHECKSUM>:name`. The checksum covers its code and the
values that it uses, so a run refuses to resume after an edit.
"""

import dis
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from brats_jax.errors import UserError

PREFIX = "<python "
_OBJECTS: dict[str, Callable[..., Any]] = {}


def register_object(plugin: Callable[..., Any]) -> str:
    """Returns the reference by which this process finds the function or class `plugin`."""
    named = plugin.func if isinstance(plugin, functools.partial) else plugin
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
    description = "\n".join(_describe_value(plugin, named.__module__, []))
    reference = f"{PREFIX}{zlib.crc32(description.encode()):08x}>:{name}"
    _OBJECTS[reference] = plugin
    return reference


def get_object(reference: str) -> Callable[..., Any]:
    """Returns the object that `register_object` gave the `reference`."""
    if reference not in _OBJECTS:
        raise UserError(
            f"{reference} was defined in another Python process. Give the same object to "
            "api.train again, as an override of its config key."
        )
    return _OBJECTS[reference]


def _describe_value(value: Any, module: str, ancestors: list[Any]) -> Iterator[str]:
    """Yields text that identifies `value`, including the definitions in `module` that it uses."""
    if any(value is ancestor for ancestor in ancestors):
        return
    if (parts := _list_parts(value, module)) is None:
        yield re.sub(r" at 0x\w+", "", repr(value))
    for part in parts or ():
        yield from _describe_value(part, module, [*ancestors, value])


def _list_parts(value: Any, module: str) -> list[Any] | None:
    """Returns the values that determine the behaviour of `value`, or None if its `repr` does."""
    match value:
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case _ if not callable(value) or getattr(value, "__module__", None) != module:
            return None
        case type():
            members = [(k, v) for k, v in vars(value).items() if k[:2] != "__" or k == "__call__"]
            return [value.__bases__, members]
        case _ if hasattr(value, "__wrapped__"):
            return [inspect.unwrap(value)]
        case FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [value.__globals__.get(name) for name in _list_names(value.__code__)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, used]
    return [type(value), getattr(value, "__dict__", None)]


def _list_names(code: CodeType) -> list[str]:
    """Returns the global names that `code` and its nested functions read."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names + [name for child in nested for name in _list_names(child)]
