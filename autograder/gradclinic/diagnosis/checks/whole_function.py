"""Checks the whole function against finite differences, and looks for what made them differ.

A difference is confirmed in float64 and narrowed to one entry. Then a hook is blamed if one changes
the gradient, or the call at which the two part, or one of the `SUSPECTS`.
"""

import logging
from collections.abc import Callable

from torch import Tensor

from gradclinic.diagnosis.checks import inplace, wrong_backward
from gradclinic.diagnosis.checks.barriers import smooth_calls
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.detached import report_cut
from gradclinic.diagnosis.checks.errors import report_checkpoint_error
from gradclinic.diagnosis.checks.nondifferentiable import report_step
from gradclinic.diagnosis.checks.wrong_slope import (
    check_ctc_scores,
    check_special_cases,
    is_unusual_ctc,
    report_call,
    scatters,
)
from gradclinic.diagnosis.experiments.call_residuals import call_at_fault
from gradclinic.diagnosis.experiments.finite_differences import Comparison
from gradclinic.diagnosis.experiments.function_slope import (
    at_an_entry,
    compare_function,
    function_gauge,
)
from gradclinic.diagnosis.experiments.gauge import Gauge
from gradclinic.diagnosis.experiments.gradient_flow import gradients
from gradclinic.diagnosis.experiments.hook_effects import changing_hooks
from gradclinic.diagnosis.experiments.in_float64 import PreciseRun
from gradclinic.diagnosis.experiments.replay import backward_line
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.fallbacks import tolerated
from gradclinic.diagnosis.tracing.source_lines import SourceLine
from gradclinic.diagnosis.tracing.tape import Call, Write, in_order, union
from gradclinic.diagnosis.tracing.tensors import is_plain

log = logging.getLogger(__name__)

WRONG = wrong_backward.KIND


def check_whole(case: Case) -> None:
    if not case.exact or not case.upstream:
        return
    if obstacle := _obstacle(case):
        check_ctc_scores(case)
        case.note(f"not checked against finite differences: {obstacle}")
        return
    tape, grads = case.tape, case.flow.gradients
    if tape.checkpoints and tape.reentrant:
        # The traced pass ran the checkpointed code directly. This one recomputes it.
        try:
            grads = gradients(case.subject, case.subject.forward(), case.upstream)
        except RuntimeError as error:
            report_checkpoint_error(case, error)
            return
    wary = bool(tape.checkpoints or tape.backwards or case.hook_lines)
    wary = wary or any(map(scatters, tape.calls)) or bool(_unprobed(case))
    wary = wary or any(call.raw == ops.UNTRACED for call in case.contributing)
    strict = wary and not any(ops.has_kinks(call.name) for call in tape.calls)
    gauge = function_gauge(case, grads)
    slope = compare_function(case, gauge, case.watched, 3 if wary else 1, strict)
    # Near a uniform guess, CTC's error is too small for float32 to show.
    doubtful = slope.verdict == "differs" or any(map(is_unusual_ctc, case.contributing))
    if doubtful and _blame(case, gauge, grads, slope, strict):
        return
    if check_special_cases(case, grads):
        return
    if slope.verdict != "agrees":
        case.note(
            "not checked against finite differences: they did not settle at this input, which "
            "may sit on a kink or a tie"
        )


def _blame(
    case: Case, gauge: Gauge, grads: list[Tensor | None], slope: Comparison, strict: bool
) -> bool:
    """Returns False if the difference does not stand up to a closer look."""
    if lines := slope.verdict == "differs" and case.hook_lines and changing_hooks(case):
        _report_hook(case, at_an_entry(case, gauge, case.watched, slope).slope, lines[0])
        return True
    run = PreciseRun(case, grads)
    if run.wide:
        slope = compare_function(case, run.gauge, case.watched, 2, strict)
    if slope.verdict != "differs":
        return False
    slope, direction = at_an_entry(case, run.gauge, case.watched, slope)
    call = None
    with tolerated(log, "looking for the call at fault"):
        call = call_at_fault(run, direction, slope.step)
    if call and not call.custom and call.name not in ops.STEPS:
        report_call(case, call, slope)
        return True
    return any(blame(case, slope) for blame in SUSPECTS)


def _obstacle(case: Case) -> str:
    """Why finite differences would mislead here, if they would."""
    if any(write.leaf for write in case.tape.writes):
        return "the function writes into its own weights"
    if any(not tensor.is_leaf for tensor in case.subject.tensors) and case.explained:
        return "a tensor is not a leaf"
    if case.epsilon > 1e-4:
        return "half precision is too coarse; a small cut term could also go unseen"
    if not all(is_plain(case.first.outputs[i]) for i in case.upstream):
        return "an output is sparse or nested"
    return next(iter(case.tape.inexact_by_design), "")


def _first(case: Case, test: Callable[[Call], object]) -> Call | None:
    return next(filter(test, in_order(case.contributing)), None)


def _everything(case: Case) -> int:
    return union(value.sources for value in case.results)


def _report_hook(case: Case, slope: Comparison, line: SourceLine | None) -> None:
    message = f"a hook changes the gradient, which gives {slope}"
    remedy = "return None to only observe"
    case.report(WRONG, message, remedy, _everything(case), None, line, "gradient-edit")


def _checkpoint(case: Case, slope: Comparison) -> bool:
    if lines := case.tape.checkpoints:
        message = (
            "a checkpoint recomputes something other than what first ran: "
            f"the gradient gives {slope}"
        )
        remedy = "keep preserve_rng_state on, and bind loop variables and state before the call"
        case.report(WRONG, message, remedy, _everything(case), line=lines[0])
    return bool(lines)


def _second_derivative(case: Case, slope: Comparison) -> bool:
    if not (case.tape.handwritten and case.tape.backwards):
        return False
    record = case.tape.handwritten[0]
    call = record.call
    message = f"the second derivative through {call.label} is wrong: the gradient gives {slope}"
    remedy = "write the backward in torch operations on saved inputs and outputs alone"
    case.report(WRONG, message, remedy, _everything(case), call, backward_line(record))
    return True


def _cut(case: Case, slope: Comparison) -> bool:
    smooth = smooth_calls(case)
    if call := _first(case, lambda c: c in smooth and c.barrier == "cut" and c.role != "upkeep"):
        report_cut(case, [call])
    return bool(call)


def _rounding(case: Case, slope: Comparison) -> bool:
    if call := _first(case, lambda c: c.name in ops.ROUNDINGS and c.lost):
        report_step(case, [call])
    return bool(call)


def _repeated_indices(case: Case, slope: Comparison) -> bool:
    if call := _first(case, scatters):
        message = (
            f"{call.label} writes twice to one place, and both get a gradient: "
            f"the gradient gives {slope}"
        )
        remedy = "make the indices unique, or add with index_add or accumulate=True"
        case.report(WRONG, message, remedy, call.live, call)
    return bool(call)


def _write_into_input(case: Case, slope: Comparison) -> bool:
    def writes(call: Call) -> list[Write]:
        inputs = {value.memory for value in call.inputs if value.live and call.custom}
        return [w for w in case.tape.writes if w.memory in inputs and w.call in call.inner]

    if call := _first(case, writes):
        message = (
            f"the forward of {call.label} writes into its input unrecorded: "
            f"the gradient gives {slope}"
        )
        remedy = "work on a copy, or return that input and call ctx.mark_dirty on it"
        case.report(inplace.KIND, message, remedy, call.live, call, writes(call)[0].call.line)
    return bool(call)


def _unprobed(case: Case) -> list[Call]:
    """The hand-written calls that were copied, but could not be judged on their own."""
    return [record.call for record in case.tape.handwritten if record.call in case.tape.not_copied]


def _untested_backward(case: Case, slope: Comparison) -> bool:
    if call := _first(case, lambda c: c in case.tape.not_copied):
        message = f"the gradient gives {slope}, and {call.label} is the one call left in doubt"
        line = backward_line(next(r for r in case.tape.handwritten if r.call.raw == call.raw))
        case.report(WRONG, message, wrong_backward.DERIVE, call.live, call, line)
    return bool(call)


def _untraced(case: Case, slope: Comparison) -> bool:
    if call := _first(case, lambda c: c.raw == ops.UNTRACED):
        message = (
            f"the gradient gives {slope}. Every traced call is right, and the result of code that "
            "cannot be traced is first used here"
        )
        remedy = "look for a cut or a wrong backward in it, or run its plain Python version"
        case.report(WRONG, message, remedy, call.live, call)
    return bool(call)


def _unknown(case: Case, slope: Comparison) -> bool:
    """Moving a tensor leaves behind what was computed from it earlier, or shares its memory."""
    tensors = case.subject.tensors
    shared = len({v.memory for v in case.tape.outside.values()}) < len(case.tape.outside)
    aliased = any(call.raw == ops.OLD_ALIAS for call in case.tape.calls)
    if shared or aliased or not all(tensor.is_leaf for tensor in tensors):
        return False
    message = f"the gradient gives {slope}, and no single call accounts for it"
    remedy = "look for a hook on a grad_fn, a global hook, or a value that is cached between calls"
    if case.whole_tape.threads:
        remedy = "look for a cut in what the other thread computes, which was not traced"
    case.report(WRONG, message, remedy, _everything(case))
    return True


# Each reports itself, and returns True, if the tape holds it. The first that does ends the search.
SUSPECTS: list[Callable[[Case, Comparison], bool]] = [
    _checkpoint,
    _second_derivative,
    _cut,
    _rounding,
    _repeated_indices,
    _write_into_input,
    _untested_backward,
    _untraced,
    _unknown,
]
