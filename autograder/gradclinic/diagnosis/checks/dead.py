"""Finds gradients that have a route to their tensor, and arrive as zero."""

from gradclinic.diagnosis.checks import harmless
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.dead_causes import compared_with_itself, explain, is_half
from gradclinic.diagnosis.checks.finding import Kind
from gradclinic.diagnosis.checks.nondifferentiable import report_step
from gradclinic.diagnosis.experiments.dead_ends import DeadEnd, find_dead_ends
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call, bits, in_order, union
from gradclinic.diagnosis.tracing.tensors import magnitude

KIND = Kind("dead", 80, "the gradient dies here", keeps_slope=True, picture="gradient_sizes")
MAX_NOTES = 3


def check_dead(case: Case) -> None:
    """Report the dead ends, beginning with the one that cuts off most tensors."""
    ends, reached = find_dead_ends(case.flow, case.epsilon)
    dead = union(end.feeds for end in ends) & ~reached & ~case.tape.given_grad & ~case.nonfinite
    _note_flat_branches(case, [end for end in ends if end.feeds and not end.feeds & ~reached])
    while ends:
        left = dead & ~case.explained
        ends.sort(key=lambda end: (end.feeds & left).bit_count())
        end = ends.pop()
        call, mask = end.call, end.feeds & left
        if not mask:
            break
        if call and _has_no_slope_anywhere(call):
            call.lost = mask
            report_step(case, [call])
        elif not _has_deeper_cause(case, end, mask):
            _note_if_harmless(case, end, mask)
            harmless.note_fitted(case, mask & ~case.explained)
            mask &= ~case.explained
            if mask and not _report_deadlock(case, end, ends, dead & ~case.explained):
                _report(case, end, mask)


def _has_no_slope_anywhere(call: Call) -> bool:
    return (
        call.barrier == "step" or call.name in ops.NOT_REPARAMETERISED or "nearest" in call.strings
    )


def _note_flat_branches(case: Case, ends: list[DeadEnd]) -> None:
    """These tensors have other routes, so the branch may only be a margin that is met."""
    flat = ops.CLAMPS - ops.EXTREMES
    calls = [e.call for e in ends if e.call and (e.how == "saturated" or e.call.name in flat)]
    for call in calls[:MAX_NOTES]:
        case.note(
            f"no gradient passes {call.label_and_line}, which is flat for all that it received"
        )


def _has_deeper_cause(case: Case, end: DeadEnd, mask: int) -> bool:
    """Whether a later check will name the cause.

    That is a module's hook, a comparison that chose what to overwrite, or the rounding that is all
    that remains of `x + (round(x) - x)`.
    """
    if end.call and end.call.raw == ops.MODULE_HOOK:
        return True
    steps = [call for call in case.contributing if call.barrier == "step"]
    if end.how == "cancelled":
        steps = [call for call in steps if call.name in ops.STEPS - ops.COMPARISONS]
    elif not end.call or end.call.name not in ops.OVERWRITES:
        return False
    return not mask & ~(union(call.lost for call in steps) & case.no_gradient)


def _note_if_harmless(case: Case, end: DeadEnd, mask: int) -> None:
    call = end.call
    if end.how not in ("zero", "cancelled"):
        return
    if not call or call.name in ops.LAYERS | ops.SUMS | ops.RESHAPES or end.how == "cancelled":
        harmless.note_cancelled_bias(case, mask)
    if call and mask & ~case.explained:
        harmless.note_placeholder(case, mask & ~case.explained, call)
    if end.how == "cancelled":
        harmless.note_initialised(case, mask & ~case.explained)
    if call and mask & ~case.explained:
        harmless.note_blank_input(case, mask & ~case.explained, call)
    if mask & ~case.explained:
        harmless.note_optimum(case, mask & ~case.explained, call)


def _report_deadlock(case: Case, end: DeadEnd, others: list[DeadEnd], left: int) -> bool:
    """Weights that start at zero and multiply each other are one fault, seen from both sides."""
    products = [e for e in (end, *others) if e.how == "zero" and _zero_factors(case, e.call)]
    mask = union(e.feeds for e in products) & left
    zeros = union(1 << i for i in bits(mask) if not magnitude(case.subject.start(i)))
    if end not in products or zeros.bit_count() < 2 or not end.feeds & zeros:
        return False
    # The zero factor may be data, such as a reward, beside weights that start at zero.
    if not any(sources & zeros for sources in _zero_factors(case, end.call)):
        return False
    message = (
        f"{case.names(zeros)} are all zeros and multiply each other, so no step "
        "can give any of them a gradient"
    )
    case.report(KIND, message, "start all but one of them from random values", mask, end.call)
    return True


def _zero_factors(case: Case, call: Call | None) -> list[int]:
    """The sources of each input that is all zeros. A layer's third is a bias, and no factor."""
    if call is None or call.name not in ops.PRODUCTS:
        return []
    twin = case.in_detail(call)
    factors = twin.inputs[: 2 if call.name in ops.LAYERS else None] if twin else []
    if not any(value.summary for value in factors):
        return [call.sources]
    return [v.sources for v in factors if v.summary and v.summary.zeros == v.summary.count]


def _report(case: Case, end: DeadEnd, mask: int) -> None:
    result = "is zero" if not mask & ~case.no_gradient else "is next to nothing"
    message = f"the gradient of {case.names(mask)} {result}"
    call = responsible_call(end)
    if call is None:
        case.report(KIND, message, "", mask)
        return
    if all(map(_is_reverse_recurrence, case.subject.named(mask))):
        call = next((user for user in call.outputs[0].users if user.name in ops.SELECTIONS), call)
        what = "at the last position the backward direction has taken only its first step"
        remedy = "join the two final hidden states instead"
    else:
        what, remedy = explain(case, call, end)
    case.report(KIND, f"{what}, so {message}", remedy, mask, call)


def _is_reverse_recurrence(name: str) -> bool:
    """Whether torch gave this name to the state's weight in a bidirectional RNN's second half."""
    return "weight_hh" in name and name.endswith("_reverse")


def responsible_call(end: DeadEnd) -> Call | None:
    """A gradient that dies in a `cat` or the like was dropped or cancelled by what came after."""
    call = end.call
    if call and (difference := compared_with_itself(call)):
        return difference
    if call is None or call.name not in ops.RESHAPES or is_half(call):
        return call
    dropping = ops.CLAMPS | ops.SELECTIONS | ops.OVERWRITES
    names = dropping if end.how == "zero" else ops.NORMS | ops.SOFTMAXES
    for _ in range(6):
        if call.name in names:
            return call
        users: list[Call] = [user for value in call.outputs for user in value.users if user.outputs]
        if len(users) != 1:
            break
        call = users[0]
    return end.call


def normalises_one_entry(call: Call) -> bool:
    """Whether it is a layer norm with a gain for a single entry, whose result is its bias."""
    gains = call.inputs[1:2] if call.name == "layer_norm" else []
    return any(gain.shape == (1,) for gain in gains)


def check_constant_norms(case: Case) -> None:
    """Only rounding comes back from these, but 1 / sqrt(eps) makes it look like a gradient."""
    for call in in_order(filter(normalises_one_entry, case.contributing))[-1:]:
        if behind := call.inputs[0].live:
            message = (
                "layer_norm over a single entry gives a constant, so no gradient passes it to "
                f"{case.names(behind)}"
            )
            remedy = "normalise a wider layer, or leave it out"
            case.report(KIND, message, remedy, behind | call.inputs[1].live, call)
            case.exact = False  # finite differences would be compared with that rounding


def check_constant_derivatives(case: Case) -> None:
    """Report a tensor that drops out when the function takes its own derivative."""
    derivatives = in_order(call for call in case.contributing if call.raw == "grad")
    for call in reversed(derivatives):  # it may well be in the first, and not in the second
        if mask := call.live & case.missing & case.unexplained:
            message = f"this derivative does not depend on {case.names(mask)}"
            case.report(KIND, message, "use activations with curvature, such as tanh", mask, call)


def check_remaining_zeros(case: Case) -> None:
    """Report the zero gradients for which no check has found a reason."""
    left = case.unexplained
    if any(case.subject.tensors[i].numel() for i in bits(left)):
        message = f"the gradient of {case.names(left)} is zero"
        case.report(KIND, message, "check gradient hooks and the upstream gradient", left)
