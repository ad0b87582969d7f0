"""Judges from the tape whether the script can have meant a cut that `diagnose` has found."""

from collections.abc import Callable

from gradclinic.diagnosis.checks.barriers import behind_lost_terms, comes_back_as_a_term, is_sample
from gradclinic.diagnosis.checks.case import Case, Entry
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call, Value, ancestors, descendants, in_order, union
from gradclinic.watching.record.events import Weight
from gradclinic.watching.record.ledger import GradientLedger
from gradclinic.watching.record.slips import multiplies_by_zero
from gradclinic.watching.replay.recording import Recording


def asked_for(cut: Call) -> str:
    """How the script asked for it: "detach", "no_grad", or not at all."""
    if is_sample(cut):
        return ""  # its no_grad is torch's
    return "no_grad" if cut.unrecorded else "detach" * (cut.name in ops.DETACHES)


def is_blatant(case: Case, entry: Entry, cut: Call, recording: Recording) -> bool:
    """Whether it takes a whole term out of the loss, or is no usual way to stop a gradient."""
    finding = entry.finding
    line = (finding.filename or "", finding.lineno or 0)
    if finding.library:
        return False  # its authors knew what they were cutting
    if is_sample(cut) and finding.kind == "detached" and _breaks_a_reconstruction(case, entry, cut):
        return True
    # A value that is written into a weight is its initialisation from the first batch.
    if recording.is_indirect(line) or any(w.leaf and w.call is cut for w in case.tape.writes):
        return False
    if cut in behind_lost_terms(case) or (cut.name == "grad" and _is_a_residual(case, entry, cut)):
        return True
    if any(recording.is_only_added(line) or comes_back_as_a_term(case, c) for c in exits(cut)):
        return True
    return not (asked_for(cut) or is_sample(cut) or cut.exit or cut.name == "grad")


def _breaks_a_reconstruction(case: Case, entry: Entry, sample: Call) -> bool:
    """What is decoded from it is compared with the input that it encodes, as in a VAE."""
    beyond = live_beyond(case, sample)
    if not beyond or beyond & entry.affected:  # a score function makes up for it
        return False
    data = _data_behind(sample.inputs, lambda call: False)
    after = descendants([sample]) & case.contributing
    errors = (c for c in after if c.name in ops.REGRESSIONS | ops.DIVERGENCES)
    return any(data & _data_behind(c.inputs, lambda c: c.name not in ops.RESHAPES) for c in errors)


def _data_behind(values: list[Value], stop: Callable[[Call], bool]) -> set[int]:
    """The memory of the batch's tensors from which these are computed."""
    behind = (value for call in ancestors(values, stop) if not stop(call) for value in call.inputs)
    return {v.memory for v in (*values, *behind) if not (v.sources or v.scalar)}


def _is_a_residual(case: Case, entry: Entry, derivative: Call) -> bool:
    """Whether it is compared with its own model's output, as in a PDE, and is no attack."""
    after = descendants([derivative]) & case.contributing
    if any(call.name in ops.LAYERS | ops.DETACHES | ops.STEPS for call in after):
        return False
    joins = [call for call in in_order(after) if call.live and call is not derivative]
    if not joins or joins[0].name not in ops.SUMS | ops.REGRESSIONS:
        return False
    # An inner step of meta-learning reads a weight, and may be meant to be of the first order.
    outputs = all(value.call for value in joins[0].inputs if value.live)
    return outputs and bool(joins[0].live & entry.affected)


def is_meant_to_learn(ledger: GradientLedger, cut: Call, weights: list[Weight]) -> bool:
    """Unlike a backbone under no_grad: it is new, and thawed by name or only bounded there."""
    models = ledger.models
    modules = models.layers_of(weights)
    if len(modules) < len(weights) or any(models.of(m).loaded or not m.training for m in modules):
        return False
    # A parameter that is multiplied with the data may be a fixed layer, as random features are.
    alone = all(value.call is None and value.live for value in cut.inputs)
    own = not any(type(module).__module__.startswith("torch.") for module in modules)
    bare = alone and own and all(models.of(module).made.direct for module in modules)
    return bare or ledger.freezes.are_picked(weights)


def is_weighted_by_zero(call: Call) -> bool:
    """By a variable that holds 0, as before a term's turn, and not by a 0 that stands there."""
    scalar = all(value.scalar for value in call.inputs)
    if not (call.name == "mul" and scalar and 0 in call.constants):
        return False
    return not (call.blame and multiplies_by_zero((call.blame.filename, call.blame.lineno)))


def exits(start: Call) -> list[Call]:
    """Where its result goes to Python, with nothing computed on the way."""
    onward = ops.RESHAPES | ops.DETACHES
    after = descendants([start], lambda call: call.name not in onward)
    return in_order(call for call in {start, *after} if call.exit)


def live_beyond(case: Case, cut: Call) -> int:
    """The weights with a gradient from what follows the cut, until it is added to other terms."""
    mask = 0
    for call in descendants([cut]) & case.contributing - {cut}:
        varying = [value for value in call.inputs if value.sources]
        scales = call.name in ops.SCALINGS and len(varying) == 1
        joins = call.name in ops.SUMS or scales
        if not (joins and all(value.scalar for value in varying)):
            mask |= union(value.live for value in varying)
    return mask
