"""Finds a wrong gradient that is made of torch's own operations, and names the one at fault."""

import math

import torch

from gradclinic.diagnosis.checks import wrong_backward
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.causes import Cause, first_cause
from gradclinic.diagnosis.experiments.call_residuals import call_at_fault
from gradclinic.diagnosis.experiments.finite_differences import Comparison, projected
from gradclinic.diagnosis.experiments.function_slope import (
    function_direction,
    function_gauge,
    without_padding,
)
from gradclinic.diagnosis.experiments.gauge import Direction, Gauge, Narrowed
from gradclinic.diagnosis.experiments.in_float64 import PreciseRun
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call, ancestors, bits, in_order, leading_to
from gradclinic.diagnosis.tracing.tensors import is_plain, keep_symmetry, noise_like, seeded

# Long enough to step right over a special case such as `abs(x) < 1e-3`.
WIDE_STEPS = (1e-2, 3e-2)
# Rounding leaves no log-probability above this.
LEAST_SCORE = 0.01


def _is_switch(call: Call) -> bool:
    return bool(call.sources) and ops.is_switch(call.name) and not call.role


def _follows_a_switch(call: Call) -> bool:
    """Whether it can choose or cancel by a special case, and one leads to it."""
    chooses = call.name in ops.SELECTIONS | ops.OVERWRITES | ops.PRODUCTS | {"div", "relu"}
    return _is_switch(call) or (chooses and any(map(_is_switch, leading_to([call]))))


_TAYLOR = (
    "give the special case the first terms of the Taylor series, or use a formula that needs no "
    "special case at this point"
)
CAUSES: list[Cause[Call]] = [
    Cause(
        "the backward of ctc_loss is right only for scores that come straight from log_softmax",
        "apply log_softmax last, after any shift, scale or mixture of the scores",
        {"ctc_loss"},
    ),
    Cause(
        "{label} writes twice to one place, and both get a gradient",
        "make the indices unique, or add with index_add or accumulate=True",
        when=lambda call: scatters(call),
    ),
    Cause(
        "{label} reads one triangle of its matrix, and its backward takes the matrix to be "
        "symmetric",
        "pass (A + A.mT) / 2",
        {"cholesky", "cholesky_ex", "eigh", "eigvalsh"},
    ),
    Cause(
        "the function is smooth here, but this condition picks a special case that has the right "
        "value and the wrong slope",
        _TAYLOR,
        when=lambda call: call.exit,
    ),
    Cause(
        "the function is smooth here, but {label} takes a special case that has the right value "
        "and the wrong slope",
        _TAYLOR,
        when=_follows_a_switch,
    ),
    Cause(
        "the backward of {label} is not the slope of its forward at this input",
        "check what it assumes of its input, or write it with elementary operations",
    ),
]


def scatters(call: Call) -> bool:
    """Whether it writes to places that a tensor of indices gives, and which may repeat."""
    if call.name not in ops.SCATTERS or not call.live:
        return False
    whole = (value for value in call.inputs if not value.dtype.is_floating_point)
    return any(value.dtype.itemsize > 1 and not value.scalar for value in whole)


def is_unusual_ctc(call: Call) -> bool:
    """Whether it is a CTC loss whose scores do not come straight from `log_softmax` by class."""
    if call.name != "ctc_loss" or not call.live:
        return False
    maker = call.inputs[0].call
    while maker and maker.name in ops.RESHAPES and maker.inputs:
        maker = maker.inputs[0].call
    if maker is None or maker.name != "log_softmax" or not maker.constants:
        return True
    shape, axis = maker.inputs[0].shape, int(maker.constants[0])
    classes = call.inputs[0].shape[-1]
    return not (axis in (-1, len(shape) - 1) and shape[-1] == classes and shape.count(classes) == 1)


def check_ctc_scores(case: Case) -> None:
    """Without finite differences, a score above 0 still shows that it is no log-probability."""
    for call in filter(is_unusual_ctc, in_order(case.contributing)):
        scores = case.summaries(call)[:1] if call.inputs[0].call else []
        if scores and scores[0].high > LEAST_SCORE:
            what, remedy = first_cause(CAUSES, call, call)
            message = f"{what}, and it received {scores[0].span}"
            case.report(wrong_backward.KIND, message, remedy, call.live, call)


def report_call(case: Case, call: Call, slope: Comparison) -> None:
    if reason := _by_design(call):
        case.note(f"{call.label_and_line} {reason}: the gradient gives {slope}")
        return
    what, remedy = first_cause(CAUSES, call, call)
    message = f"{what}: the gradient gives {slope}"
    case.report(wrong_backward.KIND, message, remedy, call.live or call.sources, call)


def _by_design(call: Call) -> str:
    live = [value for value in call.inputs if value.live]
    if call.name in ops.EMBEDDINGS:
        return "gives its padding row no gradient"
    if call.name in ops.RANKINGS or "pool" in call.name:
        return "sits on a tie, where either entry may take the gradient"
    if call.name in ("sqrt", "rsqrt", "log", "pow", "reciprocal"):
        return "is too steep here for finite differences"
    if call.name == "ctc_loss" and live and live[0].call is None:
        return "leaves part of its gradient to the log_softmax that is taken to come before it"
    if call.name in ops.SELECTIONS | ops.OVERWRITES and len(live) == 1:
        masks = ancestors(value for value in call.inputs if not value.live)
        if any(live[0] in earlier.inputs for earlier in masks):
            return "masks a tensor by its own values, as pruning does"
    return ""


def check_special_cases(case: Case, grads: list[torch.Tensor | None]) -> bool:
    """Report a point at which a smooth function is computed by a branch with another slope.

    The usual comparison misses it: it leaves zeros alone, and may not step out of the branch.
    """
    branches = (call for call in case.tape.calls if call.exit and _is_switch(call))
    if not any(map(_is_switch, case.contributing)) and not any(branches):
        return False
    gauge = function_gauge(case, grads)
    # Along one direction, the errors at two zeros may cancel.
    zeros = [_zeros_direction(case, alike) for alike in (False, True)]
    for direction in (*zeros, function_direction(case, case.watched, 0)):
        if not direction:
            continue
        slope = gauge.compare(direction, steps=WIDE_STEPS)
        # A few entries among many move the output by less than its rounding.
        faint = slope.verdict == "unknown" and _is_faint(case, gauge, direction)
        if not (slope.verdict == "differs" or faint) or not case.repeatable:
            continue
        run = PreciseRun(case, grads)
        if faint and (slope := run.gauge.compare(direction, steps=WIDE_STEPS)).verdict != "differs":
            continue
        found = run.gauge.narrowed(slope, direction, WIDE_STEPS)
        if found and _right_on_both_sides(run, found):
            call = call_at_fault(run, found.direction, found.slope.step)
            if call and _follows_a_switch(call):
                report_call(case, call, found.slope)
                return True
    return False


def _is_faint(case: Case, gauge: Gauge, direction: Direction) -> bool:
    rounding = case.epsilon * float((gauge.weights * gauge.base).nan_to_num(0, 0, 0).norm())
    return gauge.claimed(direction)[1] * WIDE_STEPS[0] < 200 * rounding


def _zeros_direction(case: Case, alike: bool) -> Direction:
    """It moves the entries that are zero: each at random, or all `alike` upwards."""
    generator, direction = seeded(40), {}
    for i in bits(case.watched & ~case.held_fixed):
        start = case.subject.start(i)
        if is_plain(start) and not start.is_complex() and (zeros := start.abs() < 1e-6).any():
            noise = noise_like(start, generator)
            noise = noise.abs() if alike else noise
            direction[i] = keep_symmetry((noise.sign() + noise.tanh() / 2) * zeros, start)
    return without_padding(case, direction)


def _right_on_both_sides(run: PreciseRun, found: Narrowed) -> bool:
    """Whether autograd itself, a little to either side, gives the slope that was measured."""
    ((index, step),) = found.direction.items()
    gap = run.gauge.gap(found.direction, found.slope.step)
    measured = run.gauge.claimed(found.direction)[0] + gap
    for distance in (found.slope.step, -found.slope.step):
        gradient = run.gradients(found.direction, distance)[index]
        beside = math.nan if gradient is None else projected(gradient, step)[0]
        if not abs(beside - measured) < 0.15 * abs(gap):
            return False
    return True
