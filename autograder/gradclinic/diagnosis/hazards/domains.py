"""Infers from one batch which other values real data could bring for an argument."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradclinic.diagnosis.hazards import properties
from gradclinic.diagnosis.hazards.arguments import Argument
from gradclinic.diagnosis.hazards.sites import (
    AT_ZERO,
    CLASS_LOSSES,
    DIVISIONS,
    POWERS,
    ignored_label,
)

# A score that is being trained may grow until a sigmoid, a tanh or a softmax rounds it to 1.
CONFIDENT = 20.0
_NEVER_ZERO = ("Exp", "Softplus")


@dataclass
class Domain:
    """`low` and `high` are the ends of the range, for all entries or for each column."""

    low: Tensor
    high: Tensor
    # How far an entry may stray where the batch suggests no hard limit.
    slack: float = 0.0
    # For masks, labels, lengths and counts: the values worth trying. Otherwise None.
    levels: list[float] | None = None
    # The levels that pad a sequence, and so never stand at its start.
    padding: list[float] = field(default_factory=list)
    kept: list[properties.Property] = field(default_factory=list)

    def fits(self, numbers: Tensor | float) -> Tensor:
        """Which of these lie in the range."""
        return (self.low - self.slack <= numbers) & (self.high + self.slack >= numbers)

    def holds(self, numbers: Tensor) -> bool:
        wide = properties.widened(numbers)
        inside = wide.is_complex() or bool(self.fits(wide).all())
        return inside and all(kept.test(wide) for kept in self.kept)

    def has(self, name: str) -> properties.Property | None:
        return next((kept for kept in self.kept if kept.name == name), None)


def infer_domain(argument: Argument) -> Domain | None:
    """None for a tensor that is better left alone: a setting, a causal mask, a grid of times."""
    given = argument.numbers
    wide = properties.widened(given)
    if not argument.is_data or given.numel() < 2 or wide.isnan().any():
        return None
    if properties.is_structure(wide):
        return None
    kept = properties.observed(wide, given.dtype)
    if given.is_complex():
        top = wide.abs().max()
        return Domain(-top, top, kept=kept)
    if _is_discrete(given, wide):
        return _discrete(argument, wide, kept)
    if not wide.isfinite().all():
        return None
    if any(one.bounds_itself for one in kept):
        return Domain(wide.new_tensor(-math.inf), wide.new_tensor(math.inf), kept=kept)
    return _continuous(argument, wide, kept)


def _is_discrete(given: Tensor, wide: Tensor) -> bool:
    if not given.is_floating_point():
        return True
    two_values = properties.has_two_values(wide) and wide.numel() > 3
    return two_values or bool((wide == wide.round()).all())


def _discrete(argument: Argument, wide: Tensor, kept: list[properties.Property]) -> Domain | None:
    given, seen = argument.numbers, wide.unique().tolist()
    named = _named_levels(argument)
    if given.dtype == torch.bool or (seen == [1] and _is_used_as_mask(argument)):
        levels = [0.0, 1.0]
    elif len(seen) == 1:
        full_lengths = given.ndim == 1 and not given.is_floating_point() and seen[0] > 1
        levels = [*seen, *named, *[1.0] * full_lengths]
    else:
        levels = [seen[0], seen[-1], seen[1], seen[-2], *named]
        if len(seen) > 2 and seen[0] > 0:
            # One number for each sample may be a length, and a sequence has at least one step.
            per_sample = given.squeeze().ndim == 1
            levels = [1.0, *levels] if per_sample else [0.0] * _nears_zero(wide) + levels
        elif len(seen) > 2 and seen[0] < 0 < seen[-1]:
            levels.append(0.0)
    levels = list(dict.fromkeys(levels))
    if len(levels) < 2:
        return None
    # Between labels that lie close together, the missing ones exist too.
    dense = len(seen) > 2 and seen[-1] - seen[0] < 4 * len(seen)
    between = range(int(seen[0]), int(seen[-1])) if dense else ()
    allowed = wide.new_tensor([*seen, *levels, *between])
    only_these = properties.Property("levels", lambda x: bool(torch.isin(x, allowed).all()))
    domain = Domain(allowed.min(), allowed.max(), levels=levels, kept=[*kept, only_these])
    if given.ndim == 2 and len(seen) > 2 and not given.is_floating_point():
        domain.padding = [n for n in {0.0, -100.0, *named} if not _fills_rows(wide == n)]
    return domain


def _named_levels(argument: Argument) -> list[float]:
    """The values that the code itself expects, since it tests for them or ignores them."""
    named: list[float] = []
    for call, value in argument.uses():
        if call.name in ("eq", "ne"):
            named += call.constants[:1]
        elif call.name in CLASS_LOSSES and value is not call.inputs[0]:
            # Every class loss ignores -100 unless told otherwise, so that says nothing.
            named += {ignored_label(call)} - {-100}
    dtype = argument.tensor.dtype
    return [float(n) for n in named if torch.tensor(float(n), device="cpu").to(dtype).item() == n]


def _is_used_as_mask(argument: Argument) -> bool:
    """A tensor of ones may also be a scale, which something divides by or takes the log of."""
    return not any(call.name in AT_ZERO | DIVISIONS | POWERS for call, _ in argument.uses())


def _fills_rows(found: Tensor) -> bool:
    """Whether a value is common in sequences, and not only as padding at their ends."""
    at_ends = bool((found[:, 1:] >= found[:, :-1]).all()) and not found[:, 0].any()
    return not at_ends and bool(found.double().mean() >= 0.2)


def _continuous(argument: Argument, wide: Tensor, kept: list[properties.Property]) -> Domain:
    maker = argument.tensor.grad_fn
    if maker is not None and maker.name().startswith(_NEVER_ZERO):
        return Domain(wide.min(), wide.max(), kept=kept)
    if maker is not None and maker.name().startswith("Sigmoid"):
        return Domain(wide.new_tensor(0), wide.new_tensor(1), kept=kept)
    if _columns_differ(wide):
        ends = wide.new_tensor([_ends(column) for column in wide.flatten(0, -2).mT])
        return Domain(ends[:, 0], ends[:, 1], kept=kept)
    low, high = _ends(wide)
    extent = max(-low, high)
    slack = extent / 2 if low < 0 < high and (low, high) != (-1, 1) else 0.0
    if slack and argument.tensor.requires_grad and extent > 1:
        slack = max(slack, CONFIDENT + 1 - min(-low, high))
    return Domain(wide.new_tensor(low), wide.new_tensor(high), slack, kept=kept)


def _columns_differ(wide: Tensor) -> bool:
    """Whether it is a table of unlike quantities, such as a price beside a rate."""
    width = wide.shape[-1]
    if not (wide.ndim == 2 and width <= 256) and not (wide.ndim == 3 and width <= 4):
        return False
    rows = wide.flatten(0, -2)
    low, high = rows.aminmax(dim=0)
    span = high - low
    if len(rows) < 4 or width < 2 or not span.any():
        return False
    if (low.max() - high.min()) > span.max():
        return True
    if 2 ** min(len(rows), 32) < 32 * width:
        return False
    one_sided = low.min() < 0 < high.max() and (torch.maximum(low, -high) > span / 4).any()
    return bool(one_sided or low.max() > high.min() or span.min() < span.max() / 10)


def _ends(wide: Tensor) -> tuple[float, float]:
    """The range that was seen, widened to the round limits that it comes close to."""
    low, high = _round_ends(wide)
    seen = wide.aminmax()
    # Where numbers that otherwise differ pile up, the loader has clamped them.
    wide = wide.unique(dim=0) if wide.ndim > 1 else wide
    ends = (wide == seen.min), (wide == seen.max)
    inner = wide[~(ends[0] | ends[1])]
    if len(inner) > 1 and len(inner.unique()) > 0.9 * len(inner) and inner.frac().any():
        low = float(seen.min) if ends[0].sum() > 1 else low
        high = float(seen.max) if ends[1].sum() > 1 else high
    return low, high


def _round_ends(wide: Tensor) -> tuple[float, float]:
    low, high = float(wide.min()), float(wide.max())
    if low >= 0 and high <= 1 and high - low >= 0.4:
        return 0.0, 1.0
    # Narrow noise around zero may lie within ±1 by chance.
    if -1 <= low < 0 < high <= 1 and high - low >= (1.2 if wide.abs().mean() >= 1 / 3 else 1.8):
        return -1.0, 1.0
    if low > 0 and _nears_zero(wide):
        low = 0.0
    if high < 0 and _nears_zero(-wide):
        high = 0.0
    return low, 255.0 if low == 0 and 230 < high < 255 else high


def _nears_zero(positive: Tensor) -> bool:
    """Whether zero looks like the end of the range. Images and sounds get the benefit of doubt."""
    low, middle, high = (float(x) for x in (positive.min(), positive.median(), positive.max()))
    if low > high / 5:
        return False
    by_chance = 8 * (middle - low) / positive.numel()
    # Prices and scales spread as far above their median, by ratio, as below it.
    lopsided = low <= 0 or math.log(middle / low) > 1.5 * math.log(high / middle)
    return positive.ndim >= 3 or (lopsided and low <= max(by_chance, 0.03 * middle))
