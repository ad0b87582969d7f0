"""Finds a term of the loss whose gradient dies, while another term hides that it does."""

from gradclinic.diagnosis.checks import dead, nondifferentiable
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.dead_causes import compared_with_itself, explain
from gradclinic.diagnosis.experiments.dead_ends import DeadEnd, find_dead_ends
from gradclinic.diagnosis.experiments.gradient_flow import Flow
from gradclinic.diagnosis.experiments.loss_terms import MAX_TERMS, term_flows, terms_of
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.bounds import Bounds
from gradclinic.diagnosis.tracing.tape import Call, Value, ancestors, bits, descendants, union

# A term smaller than this has been met, and is right to give no gradient.
MET = 1e-3
NUDGE = 0.1


def check_terms(case: Case) -> None:
    """A term's dead end is a finding only if it is still there when the weights are moved."""
    groups = terms_of(case)
    lives = [union(term.live for term in group) for group in groups]
    groups = [
        group
        for i, group in enumerate(groups)
        if union(term.sources for term in group)
        & union(lives[:i] + lives[i + 1 :])
        & ~case.explained
    ]
    if not groups or not case.repeatable:
        return
    if len(groups) > MAX_TERMS:
        case.note(f"not examined one by one: {len(groups) - MAX_TERMS} of the loss's terms")
    suspects = [
        (group, ends)
        for group, size, flow in term_flows(case, groups[:MAX_TERMS])
        if (ends := _faulty_ends(case, group, size, flow))
    ]
    for group, ends in suspects:
        lasting = union(end.feeds for end in ends)
        for distance in (NUDGE, -NUDGE):
            shift = case.subject.moved(case.subject.direction(case.watched, seed=50), distance)
            flows = [flow for *_, flow in term_flows(case, [group], shift)] if lasting else []
            lasting &= ~find_dead_ends(flows[0], case.epsilon)[1] if flows else 0
        for end in sorted(ends, key=lambda end: -end.feeds.bit_count()):
            if mask := end.feeds & lasting & ~case.explained:
                _report(case, group, end, mask)


def _faulty_ends(case: Case, group: list[Value], size: float, flow: Flow) -> list[DeadEnd]:
    """Moved to the first tape, each with only the tensors that this term leaves without any."""
    ends, reached = find_dead_ends(flow, case.epsilon)
    found = []
    for end in ends:
        mask = end.feeds & ~reached & ~case.explained & ~case.no_gradient
        if mask and end.call:
            end = DeadEnd(case.tape.calls[end.call.index], end.how, mask, end.size)
            if _is_fault(case, group, size, end, whole=not reached):
                found.append(end)
    return found


def _is_fault(case: Case, group: list[Value], size: float, end: DeadEnd, whole: bool) -> bool:
    """An empty mask, a weight of 0, a margin that is met and a bias that cancels are none."""
    call = end.call
    assert call is not None
    if end.how == "cancelled" or (end.how == "zero" and call.name in ops.SOFTMAXES | ops.NORMS):
        weights = any(case.subject.tensors[i].ndim > 1 for i in bits(end.feeds))
        confident = end.how == "zero" and size < MET and call.inputs[0].shape[-1:] != (1,)
        by_shift = call.name in ops.SUMS  # as a difference ignores what both sides share
        return (whole or (weights and not by_shift)) and not confident and not _undoes_noise(call)
    if end.how == "zero" and (
        _can_never_open(case, call) or (whole and compared_with_itself(call))
    ):
        return True
    if size < MET or call.name == "prod":  # as with boxes that do not overlap yet
        return False
    if end.how != "zero":
        return True
    return call.name in ops.ROUNDINGS or (call.name in ops.CLAMPS and not _is_hinge(call, group))


def _can_never_open(case: Case, call: Call) -> bool:
    """As a positive floor under a log-probability. A hinge at 0 may be a spare safeguard."""
    if call.name not in ("clamp", "clamp_min") or len(call.inputs) != 1:
        return False
    never_positive = Bounds({}).of(call.inputs[0]).high <= 0
    return never_positive and any(given.low > 0 for given in case.summaries(call, outputs=True))


def _undoes_noise(call: Call) -> bool:
    """A sample's density under its own distribution takes the mean out again, as it should."""
    subtracts = any(c and c.name == "sub" for c in (call, *(value.call for value in call.inputs)))
    drawn = any(c.name in ops.NOISE for c in ancestors(call.inputs))
    return bool(call.role) or (subtracts and drawn)


def _is_hinge(call: Call, group: list[Value]) -> bool:
    """Whether the term is no more than this bound, averaged, as with free bits."""
    reductions = ops.SCALINGS | ops.SUMS | ops.RESHAPES | {"pow", "square"}
    after = descendants([call]) & ancestors(group)
    return all(c.name in reductions and sum(bool(v.live) for v in c.inputs) == 1 for c in after)


def _report(case: Case, group: list[Value], end: DeadEnd, mask: int) -> None:
    call = dead.responsible_call(end)
    assert call is not None
    if call.name in ops.ROUNDINGS:
        kind, what = nondifferentiable.KIND, f"{call.label} is flat between its jumps"
        remedy = nondifferentiable.SMOOTH
    else:
        kind, (what, remedy) = dead.KIND, explain(case, call, end)
    last = next(c for c in _backwards_from(group[0]) if c.name not in ops.SCALINGS or c is call)
    message = (
        f"{what}, so one term of the loss ({last.label_and_line}) gives {case.names(mask)} no "
        "gradient, which the other terms hide"
    )
    case.report(kind, message, remedy, mask, call)


def _backwards_from(term: Value) -> list[Call]:
    return sorted(ancestors([term]), key=lambda call: -call.index)
