"""The value types and base classes of the settings, and their validation by pydantic.

A section is a frozen dataclass. Its fields are the config keys, or have the key as their alias.
Constructors and `dataclasses.replace` take attribute names, and do not validate.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import Field
from pydantic_core import ErrorDetails, PydanticCustomError

from brats_jax.errors import UserError, make_unknown_name_error

# Strict, so that neither True nor "1" is a number. An integer must fit JAX's int32.
NonNegativeInt = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
PositiveInt = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
FiniteFloat = Annotated[float, Field(strict=True, allow_inf_nan=False)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
Probability = Annotated[FiniteFloat, Field(ge=0, le=1)]
Fraction = Annotated[FiniteFloat, Field(ge=0, lt=1)]


def with_error_message(expected: str) -> pydantic.WrapValidator:
    """Returns an annotation that reports any error in a union or tuple as "must be `expected`"."""

    def validate_input(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"should be {expected}") from None

    return pydantic.WrapValidator(validate_input)


_Axis = Annotated[NonNegativeInt, Field(le=2)]
Axes = Annotated[tuple[_Axis, ...], with_error_message("a tuple of the axes 0, 1 and 2")]
_Name = Annotated[
    str, Field(pattern=r"^\w+$"), with_error_message("named with letters, digits and underscores")
]
type ByName[T] = Annotated[
    Mapping[_Name, T], pydantic.AfterValidator(lambda entries: dict(sorted(entries.items())))
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Section:
    """The base class of all settings. A field named `options` collects all undeclared keys."""

    shorthand: ClassVar[str | None] = None  # The key that a string in place of the section sets.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _collect_options(cls, values: Any) -> Any:
        keys = _get_keys(cls)
        declared_keys = [key for key in keys if key != "options"]
        if cls.shorthand and isinstance(values, str):
            return {cls.shorthand: values}
        if not isinstance(values, Mapping):
            raise ValueError(f"is a section, with the keys {', '.join(declared_keys)}")
        options = {key: value for key, value in values.items() if key not in declared_keys}
        if "options" in keys:
            return {**values, "options": options}
        if options:
            context = {"name": min(options), "keys": keys}
            raise PydanticCustomError("unknown_key", "Unknown key {name}", context)
        return values

    @pydantic.model_serializer(mode="wrap")
    def _inline_options(self, handler: Callable[[Any], Any]) -> Any:
        values = handler(self)
        options = values.pop("options", {})
        return values | options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plugin(Section):
    """A built-in name or `file.py:name`, and its keyword options."""

    shorthand = "name"
    name: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PluginEntry(Section):
    """One of several plug-ins in a dict. Without `fn`, its key in that dict names the function."""

    shorthand = "fn"
    fn: str = ""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to_plugin(self, name: str) -> Plugin:
        """Returns the plug-in that this entry describes, given its key `name`."""
        return Plugin(name=self.fn or name, options=self.options)


def parse_section[S: Section](section_type: type[S], values: Any, key: str = "") -> S:
    """Returns the `section_type` that the dict `values` describes. See `validate_value`."""
    return _validate_with(_get_adapter(section_type), values, key)


def validate_value(annotation: Any, value: Any, key: str) -> Any:
    """Returns `value` converted to the type `annotation`.

    Raises:
      UserError: For the first invalid value. Its dotted key in the message starts with `key`.
    """
    return _validate_with(pydantic.TypeAdapter(annotation), value, key)


def dump_section(section: Section, *, exclude_defaults: bool = False) -> dict[str, Any]:
    """Returns `section` as nested dicts by config key. By default it has every key."""
    return _get_adapter(type(section)).dump_python(
        section, by_alias=True, exclude_defaults=exclude_defaults, warnings=False
    )


_get_adapter: Callable[[type], pydantic.TypeAdapter] = functools.cache(pydantic.TypeAdapter)


def _get_keys(section_type: type[Section]) -> list[str]:
    return [
        pydantic.fields.FieldInfo.from_annotation(field.type).alias or field.name  # type: ignore[arg-type]
        for field in dataclasses.fields(section_type)
    ]


def _validate_with(adapter: pydantic.TypeAdapter, value: Any, key: str) -> Any:
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        raise _to_user_error(error.errors()[0], key) from None


def _to_user_error(error: ErrorDetails, root_key: str) -> UserError:
    path = [str(part) for part in (root_key, *error["loc"]) if part not in ("", "[key]")]
    key = ".".join(path) or "The config"
    if error["type"] == "unknown_key":
        name, *keys = (".".join([*path, n]) for n in (error["ctx"]["name"], *error["ctx"]["keys"]))
        return make_unknown_name_error("config key", name, keys)
    if error["type"] == "missing":
        return UserError(f"{key} is required, and is missing.")
    # Messages read "Input should be ...", "Tuple should have ..." or "Value error, is ...".
    _, should, requirement = error["msg"].partition("should ")
    reason = f"must {requirement}" if should else error["msg"].removeprefix("Value error, ")
    return UserError(f"{key} {reason}; got {reprlib.repr(error['input'])}.")
