"""Finds cuts: values that reach the output by a route that the gradient cannot follow back."""

from gradclinic.diagnosis.checks import nondifferentiable
from gradclinic.diagnosis.checks.barriers import (
    MAX_LINES,
    behind_lost_terms,
    by_line,
    consequence,
    has_no_slope,
    is_sample,
    lost,
    smooth_calls,
)
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.causes import first_cause
from gradclinic.diagnosis.checks.detached_causes import CAUSES, surrogate_of
from gradclinic.diagnosis.checks.finding import Kind
from gradclinic.diagnosis.checks.meant_cuts import note_if_meant
from gradclinic.diagnosis.experiments.cut_effect import CutEffect
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call, descendants, leading_to, union

KIND = Kind("detached", rank=50, mark="the graph is cut here")

# A loss of less than this share of the slope is the size of an epsilon in a denominator.
NEGLIGIBLE = 1e-4


def check_cuts(case: Case) -> None:
    """Report each cut behind a whole term of the loss, or through which a slope is measured."""
    smooth = smooth_calls(case)
    suspects = [group for group in _cuts(case, smooth) if not _is_harmless(case, group, smooth)]
    if any(call.updates_state for call in smooth):
        reason = "a weight or a running average is updated outside the graph"
        case.tape.inexact_by_design[reason] = None
    terms = behind_lost_terms(case)
    faults = [
        group
        for group in suspects
        if any(c in terms or (c.raw == ops.OLD_ALIAS and c in smooth) for c in group)
    ]
    others = [g for g in suspects if g not in faults and not note_if_meant(case, g)]
    faults += _carrying_slope(case, others, smooth)
    faults.sort(key=lambda group: (-(lost(group) & case.no_gradient).bit_count(), group[0].index))
    for group in faults:
        reaching = [call for call in group if call in smooth] or group
        report_cut(case, reaching, whole_term=any(call in terms for call in group))


def _cuts(case: Case, smooth: set[Call]) -> list[list[Call]]:
    """By line, the cuts that lead to the output, or to Python, from where they may come back."""

    def matters(call: Call) -> bool:
        # A hand-written checkpoint reads weights that are not its inputs, and yet serves them.
        serves = call.custom and call.lost != call.live and not call.lost & case.no_gradient
        return not (call.written_through or call.updates_state or serves)

    exits = [call for call in case.tape.calls if call.exit and call.name in ops.EXITS]
    if all(value.call for value in case.results):
        # A number that is taken once the outputs are complete, to be logged, cannot come back.
        last = max((call.index for call in case.contributing), default=-1)
        exits = [call for call in exits if call.index < last or call.name not in ops.SCALAR_EXITS]
    cuts = (call for call in smooth | leading_to(exits, has_no_slope) if call.barrier == "cut")
    return [kept for group in by_line(cuts) if (kept := list(filter(matters, group)))]


def _is_harmless(case: Case, group: list[Call], smooth: set[Call]) -> bool:
    """Whether it is a starting value kept as a target, torch's own upkeep, or a scored sample."""
    if all(call.raw == ops.OLD_ALIAS for call in group):
        if _stands_in_for_a_weight(case, group):
            return False
        alias, original = group[0].strings[0], group[0].inputs[0].name
        case.note(f"{alias} shares its memory with {original}, and will move with it")
        return True
    if all(call.role == "upkeep" for call in group):
        if any(call in smooth for call in group):
            reason = "torch keeps some statistics out of the graph on purpose"
            case.tape.inexact_by_design[reason] = None
        return True
    if any(map(is_sample, group)) and _used_only_through_log_prob(case, group):
        case.tape.inexact_by_design["samples are differentiated through log_prob alone"] = None
        return True
    return False


def _stands_in_for_a_weight(case: Case, aliases: list[Call]) -> bool:
    joins = descendants(aliases, lambda call: call.live)
    as_weight = any(call.live and call.name in ops.PRODUCTS - {"mul"} for call in joins)
    return as_weight and all(case.subject.is_parameter(call.lost) for call in aliases)


def _used_only_through_log_prob(case: Case, samples: list[Call]) -> bool:
    """As in REINFORCE, where a sample's reward only weights its score or is a critic's target."""
    scores = [call for call in descendants(samples) if call.role == "log_prob"]
    scored = descendants(scores) | set(scores)

    def absorbs(call: Call) -> bool:
        weighted = call.name in ops.WEIGHTINGS and call in scored
        regressed = call.name in ops.REGRESSIONS and call.live and call not in scored
        return bool(call.role == "log_prob" or weighted or regressed or call.barrier)

    reached = descendants(samples, absorbs)
    last = (value.call for value in case.results if value.call)
    return bool(scores) and not any(call in reached and not absorbs(call) for call in last)


def _carrying_slope(case: Case, suspects: list[list[Call]], smooth: set[Call]) -> list[list[Call]]:
    if not suspects or not case.repeatable:
        return []
    everything = [call for group in suspects for call in group]
    effect = CutEffect(case, everything, lost(everything))
    if not effect.changes(everything):
        return []
    if len(suspects) > 1 and effect.has_slope(everything) is False:
        return []  # between them, the cuts cancel
    faults = []
    for number, group in enumerate(sorted(suspects, key=lambda g: not lost(g) & case.no_gradient)):
        least = NEGLIGIBLE if any(call in smooth for call in group) else 0
        verdict = effect.has_slope(group, least) if number < MAX_LINES else None
        if verdict:
            faults.append(group)
        elif verdict is None:
            case.note(f"not checked: whether the output depends on {group[0].label_and_line}")
    return faults


def report_cut(case: Case, group: list[Call], whole_term: bool = False) -> None:
    call, mask = group[0], lost(group)
    surrogate = None if whole_term else surrogate_of(case, group)
    if surrogate == "straight-through":
        message = (
            "this is a straight-through estimator: the forward pass uses one value and the "
            "backward pass the slope of another"
        )
        case.report(KIND, message, "nothing, if it is meant", mask, call, surrogate=surrogate)
        return
    what, remedy = first_cause(CAUSES, call, call)
    message = f"{what}, so {consequence(case, mask, whole_term)}"
    if surrogate:
        message += ". That is right only if a stop-gradient is wanted"
        remedy = f"nothing, if it is meant. Otherwise {remedy}"
    kind = nondifferentiable.KIND if call.name in ops.NOT_REPARAMETERISED else KIND
    case.report(kind, message, remedy, mask, call, surrogate=surrogate)


def check_frozen(case: Case) -> None:
    frozen = union(1 << i for i, t in enumerate(case.subject.tensors) if not t.requires_grad)
    frozen |= union(bit for _, bit, _ in case.tape.frozen)
    if mask := frozen & case.missing & case.unexplained:
        line = next((line for _, bit, line in case.tape.frozen if bit & mask), None)
        message = f"requires_grad is False for {case.names(mask)}"
        case.report(KIND, message, "switch requires_grad on", mask, line=line)


def check_unseen_cuts(case: Case) -> None:
    """Report a gradient that is None although the tape shows no barrier on its route."""
    if mask := union(value.live for value in case.results) & case.missing & case.unexplained:
        uses = [call for call in case.tape.calls if call.live & mask and call.outputs]
        message = f"the output is computed from {case.names(mask)}, but "
        if early := next((call for call in uses if call.unrecorded), None):
            remedy = "leave autocast between the two passes, or pass cache_enabled=False"
            message += "autocast reuses a cast that was made here with no history"
            case.report(KIND, message, remedy, mask, early)
        # Of an attention's two results, its weights may be all that is used.
        elif uses[0].name != "multi_head_attention_forward":
            message += "autograd has no edge for it"
            case.report(KIND, message, "look inside compiled code for a cut", mask, uses[0])
    unseen = any(value.call is None and not value.name for value in case.results)
    mask = case.missing & case.unexplained
    if mask and unseen and not case.upstream and not case.entries:
        message = "the output has no grad_fn, and comes from code that could not be traced"
        remedy = "give a compiled extension a backward, and look for a cut inside TorchScript"
        case.report(KIND, message, remedy, mask)
