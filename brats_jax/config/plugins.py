"""The one way to plug in a model, head, loss, optimiser, schedule or augmentation.

Each is a built-in name, `file.py:name` or a reference from `objects.py`, with keyword options.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, get_origin

import pydantic

from brats_jax.config import objects
from brats_jax.config.schema import Plugin, validate_value
from brats_jax.errors import UserError, make_unknown_name_error


def find_plugin(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Returns `built_in[name]`, or the object `file.py:name`. Messages call it a `kind`."""
    if ":" in name:
        plugin_object = load_object(name)
        if not callable(plugin_object):
            raise UserError(
                f"The {kind} {name} must be a function or a class; got {plugin_object!r}."
            )
        return plugin_object
    if name not in built_in:
        raise UserError(
            f"{make_unknown_name_error(kind, name, built_in)} Name your own as file.py:name."
        )
    return built_in[name]


def bind_plugin(
    kind: str,
    plugin: Plugin,
    built_in: Mapping[str, Any],
    *,
    positional_count: int = 0,
    injected_arguments: Mapping[str, Any] | None = None,
    reserved_keys: Collection[str] = (),
) -> Callable[..., Any]:
    """Returns the function or class that `plugin` names, with its keyword arguments bound.

    An option whose parameter is annotated with `Literal` or `Annotated` is validated.

    Args:
      kind: What error messages call the plug-in, such as "loss".
      built_in: The built-in plug-ins, by name.
      positional_count: How many leading parameters the caller will pass.
      injected_arguments: Values for the parameters of these names, unless options set them.
      reserved_keys: The other keys of its section, to suggest for a mistyped option.
    """
    function = find_plugin(kind, plugin.name, built_in)
    declared = list(inspect.signature(function).parameters.values())[positional_count:]
    accepts_any_keyword = any(p.kind is p.VAR_KEYWORD for p in declared)
    named = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    owner = f"of the {kind} {plugin.name}"

    arguments = {name: value for name, value in (injected_arguments or {}).items() if name in named}
    for name, value in plugin.options.items():
        if name in named:
            value = _validate_option(named[name].annotation, value, f"The option {name} {owner}")
        elif not accepts_any_keyword:
            raise make_unknown_name_error(f"option {owner}:", name, {*named, *reserved_keys})
        arguments[name] = value
    required = [name for name, p in named.items() if p.default is p.empty]
    if missing := [name for name in required if name not in arguments]:
        raise UserError(f"The option {missing[0]} {owner} has no default. Set it in the config.")
    return functools.partial(function, **arguments)


def resolve_plugin(stored: str, models: Sequence[str], member_name: str) -> str:
    """Returns the built-in name `stored`, or the one of `models` that has its class name."""
    if ":" not in stored:
        return stored
    name = stored.rpartition(":")[2]
    matches = [model for model in models if model.rpartition(":")[2] == name]
    if not matches:
        raise UserError(
            f"{member_name} was trained with {stored!r}. A run cannot make code run, so name a "
            f"copy that you trust: --model=FILE.py:{name}"
        )
    return stored if stored in matches else matches[0]


def load_object(reference: str) -> Any:
    """Returns the object that `reference`, `file.py:name` or `package.module:name`, refers to."""
    if reference.startswith(objects.PREFIX):
        return objects.get_object(reference)
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        module = _load_file(Path(source).expanduser().resolve())
    else:
        try:
            module = importlib.import_module(source)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot load {reference!r}: {error}. Write file.py:name.") from error
    if not hasattr(module, name):
        raise make_unknown_name_error(
            f"name in {source}:", name, (n for n in vars(module) if n[0] != "_")
        )
    return getattr(module, name)


@contextlib.contextmanager
def wrap_plugin_errors(path: Path) -> Iterator[None]:
    """Converts any exception from the user's file `path` to a `UserError` with its line number."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
        location = f"{path}, line {lines[-1]}" if lines else str(path)
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{location}: {cause}") from error


def _validate_option(annotation: Any, value: Any, description: str) -> Any:
    """Plain annotations are not enforced, since third-party code often has inexact ones."""
    if get_origin(annotation) in (Literal, Annotated):
        with contextlib.suppress(pydantic.PydanticSchemaGenerationError):
            return validate_value(annotation, value, description)
    return value


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Paths are relative to the working directory.")
    return _execute_source(path, path.read_bytes())


@functools.cache
def _execute_source(path: Path, source: bytes) -> ModuleType:
    """The cache key has the `source` of `path`, since a notebook outlives an edit to the file."""
    name = f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    # Dataclasses, and so Linen modules, look their module up while they are being defined.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # Like a script, it can import sibling modules.
    with wrap_plugin_errors(path):
        exec(compile(source, path, "exec"), vars(module))
    return module
