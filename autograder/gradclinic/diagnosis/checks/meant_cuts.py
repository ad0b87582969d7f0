"""Recognises the cuts that a training method calls for, by how the cut value is then used."""

from collections.abc import Callable

from gradclinic.diagnosis.checks.barriers import lost
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.detached_causes import is_deliberate
from gradclinic.diagnosis.checks.optimiser import held_by
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import (
    Call,
    Value,
    bits,
    descendants,
    in_order,
    leading_to,
    union,
)


def note_if_meant(case: Case, group: list[Call]) -> bool:
    """Note these cuts, and leave the tensors behind them out of later checks, if they are meant."""
    joins = in_order(filter(_is_tracked, descendants(group, _is_tracked) & case.contributing))
    if not joins or not all(map(is_deliberate, group)):
        return False
    for reason, fits in REASONS.items():
        if fits(case, group, joins):
            mask = lost(group)
            # A gradient that has another route, and dies on that, is still to be explained.
            case.explained |= mask & case.no_gradient & ~union(v.live for v in case.results)
            case.held_fixed |= mask
            case.note(f"{group[0].label_and_line} holds {case.names(mask)} fixed: {reason}")
            return True
    return False


def _is_tracked(call: Call) -> bool:
    return any(value.live for value in call.outputs)


def _stepped(case: Case) -> int:
    return union(held_by(case, optimiser) for optimiser, _ in case.whole_tape.steps)


def _is_separate_network(case: Case, group: list[Call]) -> bool:
    """Whether what is cut off is a network of its own, no part of which this loss trains."""
    mask = lost(group)
    trained = union(value.live for value in case.results)
    return case.subject.is_parameter(mask) and not mask & trained and mask.bit_count() > 1


def _in_no_optimiser(case: Case, group: list[Call], joins: list[Call]) -> bool:
    mask, held = lost(group), _stepped(case)
    return bool(held & ~case.no_gradient) and case.subject.is_parameter(mask) and not mask & held


def _judged_beside_real(case: Case, group: list[Call], joins: list[Call]) -> bool:
    """A discriminator reads generated and real samples, and the two meet only as its scores."""
    mask = lost(group)
    if mask & union(call.live for call in joins) or not case.subject.is_parameter(mask):
        return False
    fake = (descendants(group) | set(group)) & case.contributing
    stepped = _stepped(case)
    taken = joins[0].index in {call.index for call in leading_to(case.whole_tape.backwards)}
    if taken and mask & stepped and not stepped & union(call.live for call in joins):
        return False  # this is the generator's step
    before = descendants(group, _is_tracked) & case.contributing
    if any(_joins_batches(call, mask) for call in before if not _is_tracked(call)):
        return _is_separate_network(case, group)
    layers = set(map(_layer_of, joins))
    uses = [call for call in case.tape.calls if _layer_of(call) in layers]
    real = [call for call in uses if not call.sources & mask]
    if case.contributing.isdisjoint(real):
        # The real samples had a backward call of their own. A second such call for the generated
        # ones would be the generator's.
        earlier = leading_to(case.tape.backwards)
        again = any(call.sources & mask for call in uses if call in earlier)
        return not earlier.isdisjoint(real) and not again
    only_real = (descendants(real) | set(real)) - fake
    meetings = [c for c in fake if any(value.call in only_real for value in c.inputs)]
    return bool(meetings) and all(_is_score(value) for call in meetings for value in call.inputs)


def _layer_of(call: Call) -> object:
    """What two uses of one layer have in common."""
    return call.raw, call.live, any(value.shape for value in call.outputs)


def _joins_batches(call: Call, mask: int) -> bool:
    if call.name not in ("cat", "concat", "concatenate", "vstack"):
        return False
    along_rows = all(value.shape[1:] == call.outputs[0].shape[1:] for value in call.inputs)
    return along_rows and any(not value.sources & mask for value in call.inputs)


def _is_score(value: Value) -> bool:
    return len(value.shape) <= 1 or 1 in (value.shape[1], value.shape[-1])


def _target_from_a_teacher(case: Case, group: list[Call], joins: list[Call]) -> bool:
    def compares(call: Call) -> bool:
        by_hand = _reads(call, lambda maker: maker.name in ("log_softmax", "normalize"))
        return call.name in ops.REGRESSIONS | ops.DIVERGENCES or (call.name == "mul" and by_hand)

    if lost(group) & _stepped(case) & case.no_gradient:
        return False
    predicts = ops.LAYERS | ops.DIVERGENCES | (ops.REGRESSIONS - ops.SUMS)
    used_further = any(c.name in predicts for c in descendants(joins) & case.contributing)
    return _is_separate_network(case, group) and all(map(compares, joins)) and not used_further


def _weights_a_score(case: Case, group: list[Call], joins: list[Call]) -> bool:
    scores = [call for call in case.contributing if call.role == "log_prob"]
    # Written by hand it needs more signs: a focal weight is made from the probability itself, and
    # a critic has a loss of its own.
    probabilities = ("softmax", "log_softmax", "sigmoid", "cross_entropy")
    if not lost(group) & case.no_gradient and all(
        call.name not in probabilities for call in leading_to(group)
    ):
        scores += [call for call in case.contributing if call.name in ("log_softmax", "log")]
    through = ops.RESHAPES | ops.SCALINGS | ops.SUMS | {"exp", "clamp", "gather", "getitem"}
    scored = descendants(scores, lambda c: c.name not in through and not c.role) | set(scores)
    return all(c.name in ops.WEIGHTINGS and _reads(c, scored.__contains__) for c in joins)


def _tunes_a_temperature(case: Case, group: list[Call], joins: list[Call]) -> bool:
    """As in SAC, where the log-probability of a sample is a constant in the loss of one number."""
    factors = [value for call in joins for value in call.inputs if value.live]
    numbers = all(case.subject.tensors[i].numel() == 1 for v in factors for i in bits(v.live))
    scores = [call for call in leading_to(group) if call.role == "log_prob"]
    drawn = any(call.name in ops.NOISE or call.role == "sample" for call in leading_to(scores))
    # If the loss trains the policy too, it needs that log-probability with its gradient as well.
    whole = descendants(scores, lambda call: not _is_tracked(call))
    trained = [value for value in case.results if value.live & lost(group)]
    weighted = all(call.name == "mul" for call in joins) and all(v.scalar for v in factors)
    return numbers and drawn and weighted and all(value.call in whole for value in trained)


def _is_carried_state(case: Case, group: list[Call], joins: list[Call]) -> bool:
    """What was computed before this call is only the first state of a recurrent layer."""
    subject, after = case.subject, descendants(group, _is_tracked) | set(group)
    given = (subject.originals.get(i, subject.tensors[i]) for i in bits(lost(group)))
    return not any(tensor.is_leaf for tensor in given) and all(
        call.name in ops.RECURRENCES and call.inputs[0].call not in after for call in joins
    )


def _reads(call: Call, test: Callable[[Call], bool]) -> bool:
    return any(value.live and value.call and test(value.call) for value in call.inputs)


REASONS: dict[str, Callable[[Case, list[Call], list[Call]], bool]] = {
    "the result is scored beside real samples, as in a discriminator's loss": _judged_beside_real,
    "the result is only a target for another network": _target_from_a_teacher,
    "the result only weights a log-probability, as an advantage does": _weights_a_score,
    "the result only tunes a temperature, as an entropy does": _tunes_a_temperature,
    "the result is a carried state, as in truncated backpropagation": _is_carried_state,
    "no optimiser that steps here trains them": _in_no_optimiser,
}


def note_frozen(case: Case) -> None:
    """Parameters that the function freezes are constants, unless that leaves nothing to train."""
    used = [
        (bit, line)
        for value, bit, line in case.tape.frozen
        if value in case.results or not case.contributing.isdisjoint(value.users)
    ]
    case.held_fixed |= union(bit for bit, _ in used)
    mask = union(bit for _, bit, _ in case.tape.frozen) & case.unexplained
    if mask and any(value.live for value in case.results):
        case.explained |= mask
        case.note(f"no gradient for {case.names(mask)}, which the function itself freezes")
