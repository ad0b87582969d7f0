"""Bounds a value on the tape for every input, to tell whether a guard stands before an operation.

A rule that is missing leaves a value unbounded, which never leads to a false finding.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradclinic.diagnosis.tracing.operations import REARRANGEMENTS
from gradclinic.diagnosis.tracing.tape import Call, Value
from gradclinic.diagnosis.tracing.tensors import is_plain

MAX_DEPTH = 24
# The tape has a clamp's limit without its keyword. A lone one this small is taken for a floor.
LARGEST_EPSILON = 1e-2


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


ANYTHING, NOT_NEGATIVE, UNIT = Interval(), Interval(0), Interval(0, 1)
_RANGES = {
    **dict.fromkeys(("abs", "relu", "square", "softplus", "exp", "var", "std"), NOT_NEGATIVE),
    **dict.fromkeys(("norm", "vector_norm", "cdist", "mse_loss", "l1_loss"), NOT_NEGATIVE),
    **dict.fromkeys(("sigmoid", "softmax", "one_hot", "rand", "rand_like"), UNIT),
    **dict.fromkeys(("log_softmax", "logsigmoid", "log_sigmoid"), Interval(high=0)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), Interval(-1, 1)),
}
_KEEP_RANGE = REARRANGEMENTS | {"mean", "amax", "amin", "chunk", "split", "unbind"}


class Bounds:
    """`fixed` has the tensors that no search changes, such as weights, by their value."""

    def __init__(self, fixed: Mapping[Value, Tensor]) -> None:
        self.fixed = fixed
        self.known: dict[Value, Interval] = {}

    def of(self, value: Value, depth: int = MAX_DEPTH) -> Interval:
        if value not in self.known:
            self.known[value] = _rounded(self._derive(value, depth), value.dtype)
        return self.known[value]

    def _derive(self, value: Value, depth: int) -> Interval:
        call = value.call
        if value.dtype == torch.bool:
            return UNIT
        if value.dtype.is_complex or not depth:
            return ANYTHING
        if call is None:
            tensor = self.fixed.get(value)
            if tensor is None or not is_plain(tensor) or not tensor.numel():
                return ANYTHING
            return Interval(float(tensor.min()), float(tensor.max()))
        if call.custom:
            return ANYTHING
        if call.name in _RANGES:
            return _RANGES[call.name]
        if call.name in _KEEP_RANGE and call.inputs:
            sources = call.inputs[:1] if call.name == "getitem" else call.inputs
            parts = [self.of(source, depth - 1) for source in sources]
            return Interval(min(part.low for part in parts), max(part.high for part in parts))
        if call.name not in _RULES or not call.inputs:
            return ANYTHING
        operands = [self.of(source, depth - 1) for source in call.inputs]
        operands += [Interval(c, c) for c in call.constants if not isinstance(c, bool)]
        return _RULES[call.name](call, operands)


def _rounded(bounds: Interval, dtype: torch.dtype) -> Interval:
    """An epsilon that the dtype cannot hold is no guard."""
    if math.isnan(bounds.low) or math.isnan(bounds.high):
        return ANYTHING
    if bounds in (ANYTHING, NOT_NEGATIVE, UNIT):
        return bounds
    exact = torch.tensor(bounds, dtype=torch.float64, device="cpu")
    return Interval(*(exact.to(dtype) if dtype.is_floating_point else exact.trunc()).tolist())


def _add(_: Call, operands: list[Interval]) -> Interval:
    if len(operands) != 2:
        return ANYTHING
    return Interval(operands[0].low + operands[1].low, operands[0].high + operands[1].high)


def _subtract(call: Call, operands: list[Interval]) -> Interval:
    if len(operands) != 2:
        return ANYTHING
    first, second = operands[::-1] if "rsub" in call.raw else operands
    return Interval(first.low - second.high, first.high - second.low)


def _multiply(call: Call, operands: list[Interval]) -> Interval:
    if len(call.inputs) == 2 and call.inputs[0] is call.inputs[1]:
        return NOT_NEGATIVE
    if len(operands) != 2:
        return ANYTHING
    products = [a * b if a and b else 0.0 for a in operands[0] for b in operands[1]]
    return Interval(min(products), max(products))


def _divide(call: Call, operands: list[Interval]) -> Interval:
    if len(operands) != 2 or call.raw == "__rdiv__" or operands[1].low <= 0:
        return ANYTHING
    inverse = Interval(1 / operands[1].high, 1 / operands[1].low)
    return _multiply(call, [operands[0], inverse])


def _power(call: Call, operands: list[Interval]) -> Interval:
    if len(call.constants) != 1 or call.raw == "__rpow__":
        return ANYTHING
    base, exponent = operands[0], call.constants[0]
    if base.low > 0 and 0 < exponent <= 4:
        return Interval(min(base.low, 1) ** exponent)
    return NOT_NEGATIVE if exponent % 2 == 0 or base.low >= 0 else ANYTHING


def _clamp(call: Call, operands: list[Interval]) -> Interval:
    limits = operands[1:]
    if len(limits) == 2 and len(call.inputs) != 2:
        return Interval(min(limit.low for limit in limits), max(limit.high for limit in limits))
    if len(limits) == 1 and limits[0].low > 0 and limits[0].high <= LARGEST_EPSILON:
        return _at_least(call, operands)
    return Interval(min(part.low for part in operands), max(part.high for part in operands))


def _at_least(_: Call, operands: list[Interval]) -> Interval:
    return Interval(max(part.low for part in operands), max(part.high for part in operands))


_RULES: dict[str, Callable[[Call, list[Interval]], Interval]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _at_least,
    "maximum": _at_least,
    "neg": lambda _, operands: Interval(-operands[0].high, -operands[0].low),
    "sqrt": lambda _, operands: Interval(*(math.sqrt(max(end, 0)) for end in operands[0])),
    "log": lambda _, operands: Interval(high=0) if operands[0].high <= 1 else ANYTHING,
    # A sum that may be empty is caught where its selection is.
    "sum": lambda _, operands: Interval(operands[0].low) if operands[0].low >= 0 else ANYTHING,
}
