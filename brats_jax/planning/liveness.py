"""Estimates a traced program's peak memory from the lifetimes of its arrays.

It models XLA's fusion. An element-wise result gets no buffer: each consumer recomputes it from
the buffers behind it. Only an operation that needs its operands in memory gives it one.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# These have their own kernels. So has every primitive with a convolution or a loop in it.
_UNFUSED_NAMES = {"dot_general", "sort", "top_k", "pure_callback", "optimization_barrier"}
_UNFUSED_PREFIXES = "conv_", "scan", "while", "cond"
# These read fused operands, and write a buffer.
_FUSION_ROOT_PREFIXES = "reduce", "arg", "cum", "scatter", "select_and", "psum", "pm", "all_"


@dataclasses.dataclass(eq=False)
class _Buffer:
    byte_count: int
    first_use: int
    last_use: int


@dataclasses.dataclass(eq=False)
class _Value:
    """An array, and the buffers that are read to get it. If `is_stored`, that is its own."""

    aval: Any
    buffers: frozenset[_Buffer] = frozenset()
    is_stored: bool = False
    reshaped_from: _Value | None = None


def estimate_peak_bytes(jaxpr: Jaxpr, excluded_shapes: Collection[tuple[int, ...]] = ()) -> int:
    """Returns the most bytes that `jaxpr` holds at once, without its arguments.

    Arrays with one of `excluded_shapes` do not count.
    """
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    schedule = _Schedule(excluded_shapes)
    arguments = [_Value(variable.aval, is_stored=True) for variable in jaxpr.invars]
    schedule.read_values(schedule.add_jaxpr(jaxpr, arguments), in_memory=True)
    changes = [0] * (schedule.time + 2)
    for buffer in schedule.buffers:
        changes[buffer.first_use] += buffer.byte_count
        changes[buffer.last_use + 1] -= buffer.byte_count
    return max(itertools.accumulate(changes))


def count_bytes(tree: Any) -> int:
    """Returns the bytes of the arrays, or array shapes, in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class _Schedule:
    """The buffers of a program whose kernels run in the order of its equations."""

    def __init__(self, excluded_shapes: Collection[tuple[int, ...]]) -> None:
        self.excluded_shapes = excluded_shapes
        self.buffers: list[_Buffer] = []
        self.time = 0

    def add_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        """Schedules the equations of `jaxpr` on `arguments`, and returns its results."""
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def get_value(atom: Any) -> _Value:
            return (isinstance(atom, Var) and values.get(atom)) or _Value(atom.aval, is_stored=True)

        for equation in jaxpr.eqns:
            results = self._add_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def read_values(self, values: Sequence[_Value], *, in_memory: bool) -> None:
        """Schedules one kernel that reads `values`, after storing them if `in_memory`."""
        for value in values if in_memory else ():
            self._store_value(value)
        self.time += 1
        for buffer in {buffer for value in values for buffer in value.buffers}:
            buffer.last_use = self.time

    def _add_equation(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        results = [_Value(variable.aval) for variable in equation.outvars]
        is_unfused = name in _UNFUSED_NAMES or name.startswith(_UNFUSED_PREFIXES)
        if is_unfused or name.startswith(_FUSION_ROOT_PREFIXES):
            self.read_values(operands, in_memory=is_unfused)
            if name in ("while", "cond"):
                self._allocate(max(estimate_peak_bytes(b, self.excluded_shapes) for b in bodies))
            elif name == "scan":
                self._allocate(estimate_peak_bytes(bodies[0], self.excluded_shapes))
            for result in results:
                self._assign_buffer(result)
        elif bodies and len(bodies[0].invars) == len(operands):  # A call, which XLA inlines.
            if equation.params.get("differentiated"):  # `remat` puts a barrier before its operands.
                self.read_values(operands, in_memory=True)
            return self.add_jaxpr(bodies[0], operands)
        else:
            for result in results:
                result.buffers = frozenset().union(*(operand.buffers for operand in operands))
            if name in ("reshape", "squeeze"):
                results[0].reshaped_from = operands[0]
        return results

    def _store_value(self, value: _Value) -> None:
        if value.is_stored:
            return
        if source := value.reshaped_from:  # It shares the buffer of its source.
            self._store_value(source)
            value.buffers, value.is_stored = source.buffers, True
        else:
            self.read_values([value], in_memory=False)
            self._assign_buffer(value)

    def _assign_buffer(self, value: _Value) -> None:
        shape = getattr(value.aval, "shape", ())  # A token has none.
        byte_count = count_bytes(value.aval) if shape and shape not in self.excluded_shapes else 0
        value.buffers, value.is_stored = frozenset([self._allocate(byte_count)]), True

    def _allocate(self, byte_count: int) -> _Buffer:
        self.buffers.append(_Buffer(byte_count, self.time, self.time))
        return self.buffers[-1]
