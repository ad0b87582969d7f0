"""Records the first pass, runs the checks on it, and puts the root cause first."""

import logging
from collections.abc import Callable
from dataclasses import replace

from gradclinic import torch_compat
from gradclinic.diagnosis.checks import detached, errors, loss_scale, nonleaf
from gradclinic.diagnosis.checks.case import Case, Entry
from gradclinic.diagnosis.checks.checklist import CHECKS
from gradclinic.diagnosis.checks.finding import SURROGATE_RANK
from gradclinic.diagnosis.experiments.subject import Pass, Subject
from gradclinic.diagnosis.tracing import source_lines
from gradclinic.diagnosis.tracing.fallbacks import first_line
from gradclinic.diagnosis.tracing.tape import ancestors

log = logging.getLogger(__name__)


def investigate(subject: Subject, after_first_pass: Callable[[], None] = lambda: None) -> Case:
    whole = first = _first_pass(subject)
    subject.stop_at = _backward_to_stop_at(whole)
    if subject.stop_at is not None:
        whole.outputs.clear()
        first = subject.forward(trace=True)
    after_first_pass()
    subject.reentrant = first.tape.reentrant
    case = Case(subject, first, whole_step=whole.tape)
    if first.error is None and first.outputs:
        case = loss_scale.without_overflow(case)
    nonleaf.check_grad_reads(case, whole.tape)
    if first.error is None and not case.entries:
        _examine(case)
    if whole.error and not case.entries:
        errors.report_forward_error(case, whole.error)
    if first.error:
        case.note("not checked: everything else, because the forward pass stops at this error")
    case.entries = _ranked(case.entries)
    return case


def _first_pass(subject: Subject) -> Pass:
    subject.initialise_lazy_modules()
    had_compiler = torch_compat.compiler_loaded()
    done = subject.forward(trace=True, show_prints=True)
    # Some lazy modules are met only when they are called, and so is a first `torch.compile`.
    started_compiler = not had_compiler and torch_compat.compiler_loaded()
    again = subject.initialise_lazy_modules() or started_compiler
    return subject.forward(trace=True) if again else done


def _backward_to_stop_at(whole: Pass) -> int | None:
    """If the function is a training step, which of its backward calls has the loss to examine."""
    backwards = whole.tape.backwards
    if backwards and whole.error:
        last = backwards[-1]
        inside = source_lines.raised(whole.error) == last.line or not last.end_node
        from_leaves = [leaf for *_, leaf in whole.tape.empty_grads]
        return len(backwards) - 1 if all(from_leaves) and (inside or from_leaves) else None
    position = max((i for i, call in enumerate(backwards) if call.raw == "backward"), default=None)
    if position is None:
        return None
    # If it returns something that it computed after that call, examine what it returns.
    last = backwards[position]
    spent = ancestors(last.inputs)
    makers = (value.call for value in whole.values if value.live and value.call)
    later = any(call not in spent and call.first_node >= last.first_node for call in makers)
    return None if later else position


def _examine(case: Case) -> None:
    if not case.first.outputs:
        message = "the function must return a tensor, or tensors in a tuple, list or dict"
        errors.reraise(TypeError(message))
    if not case.subject.tensors:
        message = "no parameter or argument requires grad, so there is no gradient to examine"
        case.report(detached.KIND, message, "call requires_grad_() on what should be trained", 0)
    # The backward pass comes before any other run, while the saved tensors are as they were.
    elif error := case.flow.error:
        errors.report_backward_error(case, error)
    else:
        _run_checks(case)


def _run_checks(case: Case) -> None:
    for check in CHECKS:
        try:
            check.run(case)
        except Exception as error:
            # Some tensors lack the arithmetic that a check needs. It might have found a harmless
            # reason for a missing or inexact gradient, so no later check may call that a fault.
            case.explained, case.exact = case.explained | case.no_gradient, False
            log.info("%s failed", check.run.__name__, exc_info=True)
            case.complete = False
            case.note(
                f"not checked: gradclinic's own {check.run.__name__} failed with "
                f"{first_line(error)}. That is no fault of your code"
            )


def _ranked(entries: list[Entry]) -> list[Entry]:
    """Sort by rank, and merge the findings that name one line into the first of them."""

    def rank(entry: Entry) -> int:
        return entry.kind.rank + (SURROGATE_RANK if entry.finding.surrogate else 0)

    kept: dict[object, Entry] = {}
    for entry in sorted(entries, key=rank):
        finding = entry.finding
        key = (finding.filename, finding.lineno, finding.library) if finding.lineno else id(entry)
        if first := kept.get(key):
            tensors = tuple(dict.fromkeys(first.finding.tensors + finding.tensors))
            first.finding = replace(first.finding, tensors=tensors)
        else:
            kept[key] = entry
    return list(kept.values())
