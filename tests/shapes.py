"""Checks the source's array annotations while the tests run.

A general type checker would also tell NumPy's arrays from JAX's, which JAX itself does not.
"""

import functools
import inspect
import typing
from collections.abc import Mapping, Sequence

from jaxtyping import AbstractArray


def checked(function):
    """For jaxtyping's import hook, under which a named axis has one length in a whole call."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check("the result", result, signature.return_annotation)
        return result

    return call


def _check(name, value, annotation):
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, AbstractArray):
        if hasattr(value, "shape") and not isinstance(value, _of_any_library(annotation)):
            raise TypeError(f"{name} is {value.dtype}{value.shape}, not {annotation.__name__}")
    elif origin is tuple and ... not in inner and isinstance(value, tuple):
        for item, kind in zip(value, inner, strict=True):
            _check(name, item, kind)
    elif origin in (list, Sequence) and isinstance(value, list | tuple):
        for item in value:
            _check(name, item, inner[0])
    elif origin in (dict, Mapping) and isinstance(value, dict):
        for item in value.values():
            _check(name, item, inner[1])


@functools.cache
def _of_any_library(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]
