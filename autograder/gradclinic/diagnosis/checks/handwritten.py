"""Runs each hand-written backward alone, through tests for several kinds of finding."""

import logging
from collections.abc import Callable

import torch

from gradclinic.diagnosis.checks import inplace, kernel, layout, wrong_backward
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.finding import Draft
from gradclinic.diagnosis.experiments.replay import Replay, arguments, backward_line, trace_alone
from gradclinic.diagnosis.experiments.replay_reference import ReferenceRun
from gradclinic.diagnosis.tracing.fallbacks import first_line, tolerated
from gradclinic.diagnosis.tracing.tape import Handwritten, union
from gradclinic.diagnosis.tracing.tensors import differ

log = logging.getLogger(__name__)


def check_handwritten(case: Case) -> None:
    blamed = set()
    for record in case.tape.handwritten:
        call = record.call
        reached = record.upstream is not None or case.flow.error or case.tape.backwards
        if call.raw in blamed or not reached:
            continue
        case.subject.snapshot.restore()
        draft = _first_fault(case, record)
        if draft and _bypasses_its_arguments(case, record):
            case.tape.not_copied.append(call)  # which leaves it to the whole function's check
        elif draft:
            blamed.add(call.raw)
            line = draft.line or backward_line(record)
            alike = [other for other in case.tape.calls if other.custom and other.raw == call.raw]
            affected = union(other.live for other in alike)
            case.report(
                draft.kind, draft.message, draft.remedy, affected, call, line, draft.surrogate
            )
            case.entries[-1].latent = draft.latent and len(alike) == 1
    tested = {(record.call.raw, record.call.line) for record in case.tape.handwritten}
    for call in case.tape.not_copied:
        if call.raw not in blamed and (call.raw, call.line) not in tested:
            case.note(f"not probed on their own: some of the later calls of {call.label}")


def _bypasses_its_arguments(case: Case, record: Handwritten) -> bool:
    """Whether it reaches an argument by another route too, so that a replay on copies misleads.

    A home-made checkpoint is given a module and its weights, and reads them through the module.
    """
    direct = record.call.inputs[: len(arguments(record))]
    weights = {
        key
        for key, value in case.tape.outside.items()
        if value.live and any(value in call.inputs for call in record.call.inner)
        if value in direct
    }
    if not weights or not case.subject.discover:
        return False
    alone = trace_alone(lambda: Replay(record, arguments(record)))
    return not weights.isdisjoint(alone.outside)


def _first_fault(case: Case, record: Handwritten) -> Draft | None:
    label = record.call.label
    try:
        run = ReferenceRun(record)
    except Exception as error:
        case.note(f"not checked: {label} could not be called on its own ({first_line(error)})")
        case.tape.not_copied.append(record.call)
        return None
    if not run.replay.outputs or not run.replay.wanted:
        return None
    try:
        run.run_backward()
    except Exception as error:
        if fault := kernel.draft(error):
            return fault
        if record.returned:  # it ran inside the model, so the replay is what upsets it
            case.note(f"not probed on its own: {label}, whose backward runs only inside the model")
            case.tape.not_copied.append(record.call)
            return None
        message = f"the backward of {label} raised {first_line(error)}"
        remedy = "return one gradient for each input of forward, in that input's shape"
        return Draft(wrong_backward.KIND, message, remedy)
    return next((draft for test in TESTS if (draft := test(case, run))), None)


def _disturbed_in_model(case: Case, run: ReferenceRun) -> Draft | None:
    """A backward that is right alone may read something that the model has changed since."""
    with tolerated(log, f"comparing {run.label} alone and in the model"):
        if _differs_in_model(run.record):
            return inplace.write_after_forward(case, run.record.call) or Draft(
                wrong_backward.KIND,
                f"the backward of {run.label} is right on its own but not in this model: it reads "
                "something that has changed since its forward",
                "keep what the backward needs on ctx, never in a global, a class or a shared "
                "buffer",
            )
    return None


def _differs_in_model(record: Handwritten) -> bool:
    if not record.upstream or not record.returned:
        return False
    given = arguments(record)
    replay = Replay(record, given)
    pairs = zip(replay.results, record.upstream, strict=True)
    upstream = [torch.zeros_like(r) if g is None else g for r, g in pairs if r.requires_grad]
    alone = replay.gradients(upstream)
    positions = [i for i, tensor in enumerate(given) if any(tensor is a for a in record.args)]
    inside = [record.returned[positions.index(i)] for i in replay.wanted]
    return any(b is not None and differ(b, a) for a, b in zip(alone, inside, strict=True))


# A function is reported for the first of these that it fails.
TESTS: list[Callable[[Case, ReferenceRun], Draft | None]] = [
    wrong_backward.wrong_slope,
    inplace.writes_into_upstream,
    wrong_backward.loses_precision,
    wrong_backward.returns_uninitialised,
    layout.ignores_strides,
    _disturbed_in_model,
]
