"""Finds a hand-written backward that does not give the derivative of its forward."""

import logging
import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.finding import Draft, Kind
from gradclinic.diagnosis.experiments.finite_differences import Comparison, projected
from gradclinic.diagnosis.experiments.replay import Replay, computing_line, connected
from gradclinic.diagnosis.experiments.replay_reference import ReferenceRun
from gradclinic.diagnosis.experiments.replay_slopes import Point, nearby, random_direction
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.copies import exact_copy
from gradclinic.diagnosis.tracing.fallbacks import first_line, tolerated
from gradclinic.diagnosis.tracing.tape import Call, ancestors
from gradclinic.diagnosis.tracing.tensors import differ, flat, is_plain, magnitude, type_name, wide

log = logging.getLogger(__name__)

KIND = Kind("wrong_backward", rank=20, mark="wrong backward")
DERIVE = "derive the vector-Jacobian product again, and test it with torch.autograd.gradcheck"
_IF_MEANT = "nothing, if it is meant"


def wrong_slope(case: Case, run: ReferenceRun) -> Draft | None:
    """Compare with finite differences at the user's inputs, in float64 if possible, and nearby."""
    inputs, positions = run.doubles or run.inputs, connected(run.record)
    movable = {i for i in positions if is_plain(inputs[i]) and inputs[i].numel()}
    # Ones and zeros hide a missing factor, which shows at a point nearby.
    moved = [nearby(tensor) if i in movable else tensor for i, tensor in enumerate(inputs)]
    settled = set()
    for place in (inputs, moved):
        try:
            point = Point(run.record, place, run.upstream)
        except Exception as error:
            log.debug("%s could not be compared at one point: %s", run.label, first_line(error))
            continue
        for which, i in enumerate(positions):
            if i not in movable:
                continue
            slope, direction = point.judge(which)
            if slope.verdict == "differs" and place is inputs and _is_right_in_place(point, which):
                case.note(
                    f"{run.label} leaves part of its gradient for {run.names[which]} to the "
                    "log_softmax that comes before it"
                )
                movable.remove(i)
                settled.add(i)
                continue
            if slope.verdict == "differs":
                draft = _describe(point, which, slope, direction, run.names[which])
                lucky = not _follows_upstream(point, which) and _is_right_as_used(point)
                return draft._replace(latent=lucky)
            if slope.verdict == "agrees":
                settled.add(i)
    for name, i in zip(run.names, positions, strict=True):
        if i not in settled and inputs[i].numel():
            case.note(
                f"not checked: finite differences could not settle the gradient of {run.label} for "
                f"{name} ({type_name(inputs[i].dtype)})"
            )
    return None


def _is_right_in_place(point: Point, which: int) -> bool:
    """Whether it is given log-probabilities, and is right along every change that keeps them so."""
    given, values = point.given(which).detach(), point.record.call.inputs
    makers = (ancestors([v], lambda c: c.name not in ops.RESHAPES) for v in values if v.live)
    if not any(call.name == "log_softmax" for calls in makers for call in calls):
        return False
    for axis in range(given.dim()):
        if magnitude(given.logsumexp(axis)) < 1e-4:
            noises = (random_direction(given, seed) for seed in (1, 2))
            within = (d - (d * given.exp()).sum(axis, keepdim=True) for d in noises)
            return all(point.slope(which, d).verdict == "agrees" for d in within)
    return False


def _is_right_as_used(point: Point) -> bool:
    """For the upstream gradient that it had in the model, such as the ones that `.sum()` gives."""
    given = [tensor for tensor in point.record.upstream or () if tensor is not None]
    if [tensor.shape for tensor in given] != [tensor.shape for tensor in point.upstream]:
        return False
    used = Point(point.record, point.inputs, given)
    return all(used.judge(i)[0].verdict == "agrees" for i in range(len(used.gradients)))


def _with_upstream_times(point: Point, which: int, factor: float) -> Tensor:
    replay = Replay(point.record, point.inputs)
    return replay.gradients(replay.cast([factor * tensor for tensor in point.upstream]))[which]


def _follows_upstream(point: Point, which: int) -> bool:
    return not differ(_with_upstream_times(point, which, 2), 2 * point.gradients[which])


def _ignores_upstream(point: Point, which: int) -> bool:
    """Of a function that maps many entries to as many. No estimator of a slope does that."""
    gradient = point.gradients[which]
    if point.base.numel() < 2 or len(point.gradients) > 1:
        return False
    if not (magnitude(gradient) and magnitude(flat(point.upstream))):
        return False
    return torch.equal(_with_upstream_times(point, which, -2), gradient)


def _describe(point: Point, which: int, slope: Comparison, direction: Tensor, name: str) -> Draft:
    label, given = point.record.call.label, point.given(which)
    source = wide(given).flatten()
    gradient = wide(point.gradients[which])
    unchanged = source.shape == point.base.shape and torch.equal(source, point.base)
    # Feedback alignment puts a gradient of its own behind an identity, but never a constant one.
    injected = unchanged and differ(gradient, gradient.mean().expand_as(gradient))
    if source.shape == point.base.shape and not injected and _ignores_upstream(point, which):
        message = f"for {name}, the backward of {label} ignores the gradient that it is given"
        return Draft(KIND, message, "multiply by it, or return it as it is for a slope of 1")
    if unchanged:
        message = (
            f"{label} returns {name} unchanged but alters its gradient, as gradient reversal, "
            "scaling and clipping do"
        )
        return Draft(KIND, message, _IF_MEANT, surrogate="gradient-edit")
    across = random_direction(given, 9)
    other = point.slope(which, across)
    if slope.measured == other.measured == 0 and source.shape == point.base.shape:
        message = (
            f"{label} is flat between jumps and its backward makes up a slope: a "
            "straight-through estimator"
        )
        return Draft(KIND, message, _IF_MEANT, surrogate="straight-through")
    if magnitude(point.gradients[which]) == 0:
        message = f"the backward of {label} gives {name} no gradient, but the result depends on it"
        return Draft(KIND, message, DERIVE)
    if slope.measured == other.measured == 0:
        if point.base.numel() > 1 or _follows_upstream(point, which):
            message = f"{label} does not depend on {name}, and hands it a gradient from elsewhere"
            return Draft(KIND, message, _IF_MEANT, surrogate="gradient-edit")
        message = f"for {name}, the backward of {label} ignores the gradient that it is given"
        return Draft(
            KIND, message, "multiply by it: it carries the term's weight and the loss scale"
        )
    if source.shape != point.base.shape and _quantises(point.record.call):
        message = (
            f"{label} rounds every entry, and its backward makes up a slope for {name}, as a "
            "quantiser with a learnt step does: a straight-through estimator"
        )
        return Draft(KIND, message, _IF_MEANT, surrogate="straight-through")
    if _is_in_another_place(point, which, [(direction, slope), (across, other)]):
        message = f"the backward of {label} returns the gradient for {name} in another's place"
        return Draft(KIND, message, "return the gradients in the order of forward's inputs")
    ratio = slope.claimed / slope.measured if slope.measured else math.nan
    constant = other.measured and abs(other.claimed / other.measured - ratio) < 1e-3 * abs(ratio)
    gives = f"{ratio:.3g} times the true gradient"
    if not constant:
        narrowed = point.gauge(which).narrowed(slope, {0: direction})
        gives = str(narrowed.slope if narrowed else slope)
    # A factor that is missing altogether belongs where the gradient is returned.
    line = computing_line(point.record, which) if _follows_upstream(point, which) else None
    return Draft(KIND, f"for {name}, the backward of {label} gives {gives}", DERIVE, line)


def _is_in_another_place(point: Point, which: int, slopes: list[tuple[Tensor, Comparison]]) -> bool:
    """Whether what it returns for another input has the slopes that were measured for this one."""
    own = point.gradients[which]
    return any(
        all(
            math.isclose(projected(gradient, direction)[0], slope.measured, rel_tol=1e-3)
            for direction, slope in slopes
        )
        for gradient in point.gradients
        if gradient.shape == own.shape and differ(gradient, own)
    ) and not _is_right_for_the_others(point, which)


def _is_right_for_the_others(point: Point, which: int) -> bool:
    """Two inputs may have the same true gradient, as the terms of a sum do."""
    others = (i for i in range(len(point.gradients)) if i != which)
    return all(point.judge(i)[0].verdict != "differs" for i in others)


def _quantises(call: Call) -> bool:
    """Whether each entry of its result comes from a rounded number, and from small tensors."""
    result = call.outputs[0]
    made = (v for inner in reversed(call.inner) for v in inner.outputs if v.memory == result.memory)
    pending, seen, rounded = list(islice(made, 1)), set(), False
    while pending:
        value = pending.pop()
        if value in seen or value.shape != result.shape:
            continue
        seen.add(value)
        if value.call not in call.inner or value.call is None:
            return False
        if value.call.name in ops.STEPS:
            rounded |= value.call.name not in ops.COMPARISONS
        else:
            pending += value.call.inputs
    return rounded


def loses_precision(case: Case, run: ReferenceRun) -> Draft | None:
    """See whether a backward that is right in float64 is lost to rounding in the user's dtype."""
    if not run.doubles:
        return None
    replay = Replay(run.record, run.doubles, autocast=False)
    exact = replay.gradients(replay.cast(run.upstream))
    for name, low, high in zip(run.names, run.gradients, exact, strict=True):
        truth = wide(high.to(low.dtype))
        error, size = float((wide(low) - truth).norm()), float(truth.norm())
        floor = torch.finfo(low.dtype).eps * float(flat(run.upstream).norm())
        if math.isfinite(error) and error > 0.1 * size + floor and size > 0:
            message = (
                f"in {type_name(low.dtype)} the backward of {run.label} is off by "
                f"{error / size:.0%} for {name}, though it is right in float64"
            )
            return Draft(KIND, message, "do the sums and differences in float32 or wider")
    return None


class _FillEmpty(torch.overrides.TorchFunctionMode):
    """Fills each uninitialised tensor with a large number. Fresh memory is often zero by luck."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        blank = getattr(func, "__name__", "") in ops.UNINITIALISED
        return result.fill_(97) if blank and result.is_floating_point() else result


def returns_uninitialised(case: Case, run: ReferenceRun) -> Draft | None:
    def backward(replay: Replay) -> tuple[Any, ...]:
        result = replay.call_backward(replay.for_results([exact_copy(g) for g in run.upstream]))
        return result if isinstance(result, tuple) else (result,)

    with tolerated(log, f"looking for uninitialised memory in {run.label}"):
        first, second = Replay(run.record, run.inputs), Replay(run.record, run.inputs)
        usual = backward(first)
        with _FillEmpty():
            filled = backward(second)
        pairs = zip(filled, usual, strict=True)
        if any(isinstance(a, Tensor) and magnitude(a) > 10 and differ(a, b) for a, b in pairs):
            message = f"the backward of {run.label} returns memory that it never wrote"
            return Draft(KIND, message, "start from zeros, not from torch.empty")
    return None
