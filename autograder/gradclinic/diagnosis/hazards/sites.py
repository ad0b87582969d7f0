"""Lists the sites on a tape: singular operations that the data reaches, with no guard before them.

A set of arguments is an int, in which bit i stands for the i-th of them.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.bounds import Bounds
from gradclinic.diagnosis.tracing.tape import Call, Value, union


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


AT_ZERO = _names("sqrt rsqrt log log2 log10 lgamma digamma")
POWERS = _names("pow float_power")
DIVISIONS = _names("div true_divide reciprocal remainder fmod mod")
AT_ONE = _names("acos asin atanh erfinv")
OVERFLOWING = _names("exp exp2 expm1 sinh cosh")
# The tape cannot show that these are safe.
_ALWAYS = _names(
    """log1p logit acosh ndtri xlogy xlog1py entr kl_div poisson_nll_loss hypot atan2 angle
    addcdiv corrcoef cdist pdist cumprod det logdet slogdet inv inv_ex inverse solve solve_ex
    solve_triangular cholesky cholesky_ex cholesky_solve cholesky_inverse lstsq svd eig eigh qr
    pinv pinverse svd_lowrank pca_lowrank cond"""
)
# Their epsilon is lost in float16, and their second derivative is singular at zero.
_NORMS = _names("norm vector_norm normalize cosine_similarity pairwise_distance std dist")
_AVERAGES = _names(
    """mean nanmean std var std_mean var_mean cov median mse_loss l1_loss smooth_l1_loss huber_loss
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits"""
)
_SELECTIONS = _names("masked_select nonzero argwhere unique")
_FILLS = _names("masked_fill where setitem index_put mul add")
_NUMBER_EXITS = ops.SCALAR_EXITS | {"int", "index", "tolist"}
CLASS_LOSSES = _names("cross_entropy nll_loss")


@dataclass(frozen=True)
class SingularSite:
    """`arguments` are those that reach the operand which can be singular."""

    call: Call
    arguments: int
    # It brings in an inf as a mask, so the NaN comes later.
    masks: bool = False
    # Nothing but arguments filled with this label can make it fail.
    only_label: float | None = None


def find_sites(case: Case, starts: Mapping[Value, int]) -> list[SingularSite]:
    """`starts` gives the set of arguments that each of some values from outside stands for."""
    saved = case.subject.snapshot.tensors
    fixed = {
        value: saved[key].values
        for key, value in case.tape.outside.items()
        if key in saved and value not in starts
    }
    reader = _TapeReader(starts, Bounds(fixed), case)
    sites = (reader.read(call) for call in case.tape.calls)
    return [site for site in sites if site and site.arguments and site.call in case.contributing]


class _TapeReader:
    """Follows the arguments along the tape, one call at a time."""

    def __init__(self, starts: Mapping[Value, int], bounds: Bounds, case: Case) -> None:
        self.bounds, self.starts = bounds, starts
        # For each value, the arguments that decide its numbers, and those that decide its size.
        self.reach: dict[Value, int] = defaultdict(int, starts)
        self.sized: dict[Value, int] = defaultdict(int)
        # Those from which Python has had a number, which may come back as a constant.
        self.escaped = 0
        self.last_derivative = max((call.index for call in case.tape.backwards), default=-1)

    def read(self, call: Call) -> SingularSite | None:
        reach = union(self.reach[value] for value in call.inputs)
        sized = union(self.sized[value] for value in call.inputs) | self._chooses(call, reach)
        if call.name in ops.LITERALS:
            reach |= self.escaped
        for value in call.outputs:
            self.reach[value] = reach
            self.sized[value] = sized if value.shape else 0
        if call.name in _NUMBER_EXITS or call.name in _SELECTIONS | {"getitem"}:
            self.escaped |= reach if call.exit else sized
        if not reach or not call.inputs or not call.outputs or call.role == "upkeep":
            return None
        if call.name in _AVERAGES and sized:
            return SingularSite(call, reach if call.name in CLASS_LOSSES else sized)
        return self._site(call, reach)

    def _chooses(self, call: Call, reach: int) -> int:
        """The arguments that decide how many entries the call picks out."""
        if call.name in _SELECTIONS or (call.name == "where" and call.outputs[:1] and _picks(call)):
            return reach
        indices = call.inputs[1:] if call.name == "getitem" else []
        return union(self.reach[v] for v in indices if v.dtype == torch.bool or not v.shape)

    def _site(self, call: Call, reach: int) -> SingularSite | None:
        name, first = call.name, call.inputs[0]
        if call.custom or call.raw == ops.UNTRACED or name in _ALWAYS:
            return SingularSite(call, reach)
        if name in DIVISIONS:
            if len(call.inputs) == 1 and call.raw != "__rdiv__" and name != "reciprocal":
                return SingularSite(call, self.escaped)
            divisor = first if call.raw == "__rdiv__" else call.inputs[-1]
            return None if self._avoids_zero(divisor) else SingularSite(call, self.reach[divisor])
        if name in AT_ZERO or name in POWERS:
            return None if self._is_smooth(call) else SingularSite(call, reach)
        if name in AT_ONE:
            low, high = self.bounds.of(first)
            return None if low > -1 and high < 1 else SingularSite(call, reach)
        if name in OVERFLOWING:
            return None if self.bounds.of(first).high < 10 else SingularSite(call, reach)
        if name in _NORMS:
            twice = call.index < self.last_derivative
            return SingularSite(call, reach) if twice or first.dtype == torch.float16 else None
        if name in CLASS_LOSSES:
            return self._class_loss(call)
        return self._mask(call)

    def _avoids_zero(self, value: Value) -> bool:
        """Far enough that a slope, which divides by the square, cannot overflow."""
        low, high = self.bounds.of(value)
        return max(low, -high) >= (4e-3 if value.dtype == torch.float16 else 1e-18)

    def _is_smooth(self, call: Call) -> bool:
        if call.raw == "__rpow__":
            return self.bounds.of(call.inputs[0]).high < 10
        base = call.inputs[0]
        if call.name in POWERS and len(call.inputs) == 1 and call.constants:
            exponent = call.constants[0]
            if exponent >= 0 and (exponent % 1 == 0 or (exponent > 2 and self._signless(base))):
                return True
        return self._signless(base) and self._avoids_zero(base)

    def _signless(self, value: Value) -> bool:
        return self.bounds.of(value).low >= 0

    def _class_loss(self, call: Call) -> SingularSite | None:
        """The mean over no labels is NaN. Class weights of zero can bring that about too."""
        if len(call.inputs) < 2 or "mean" not in call.strings:
            return None
        labels = source = call.inputs[1]
        while source.call and source.call.name in ops.REARRANGEMENTS and source.call.inputs:
            source = source.call.inputs[0]
        as_given = source in self.starts and len(call.inputs) == 2
        return SingularSite(
            call, self.reach[labels], only_label=ignored_label(call) if as_given else None
        )

    def _mask(self, call: Call) -> SingularSite | None:
        conditions = union(self.reach[v] for v in call.inputs if v.dtype == torch.bool)
        if call.name in ops.SOFTMAXES:
            return SingularSite(call, conditions, masks=True)
        if call.name not in _FILLS:
            return None
        makers = [value.call for value in call.inputs if value.call and not value.call.inputs]
        numbers = [number for maker in (call, *makers) for number in maker.constants]
        if conditions:
            numbers += [self.bounds.of(v).low for v in call.inputs if not v.call and not v.shape]
        # Two masks of the lowest number add up to -inf.
        huge = 6e4 if call.outputs[0].dtype == torch.float16 else 1e38
        if not any(abs(number) >= huge for number in numbers if not math.isnan(number)):
            return None
        scaled = self.reach[call.inputs[0]] if call.name == "mul" else 0
        return SingularSite(call, conditions or scaled, masks=True)


def _picks(call: Call) -> bool:
    """Whether this `where` is the one that gives indices."""
    return len(call.inputs) == 1 and not call.constants


def ignored_label(call: Call) -> float:
    """The `ignore_index` of a class loss."""
    return next((number for number in call.constants if type(number) is int), -100)
