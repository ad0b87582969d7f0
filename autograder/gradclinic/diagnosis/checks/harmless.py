"""Notes the harmless reasons for a missing gradient, so that no later check reports it."""

import logging

import torch
from torch import Tensor, nn

from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.experiments.gradient_flow import gradients
from gradclinic.diagnosis.experiments.subject import Shift
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.fallbacks import tolerated
from gradclinic.diagnosis.tracing.tape import Call, ancestors, bits, descendants, union
from gradclinic.diagnosis.tracing.tensors import is_plain, magnitude

log = logging.getLogger(__name__)

# How many other seeds, optimiser steps and small moves of the weights to try.
DRAWS = 12
STEPS = 5
# A loss below this may have nothing left to learn from its batch.
FITTED = 1e-4
NUDGES = 6


def _note(case: Case, mask: int, reason: str) -> None:
    if mask:
        case.explained |= mask
        case.note(f"no gradient for {case.names(mask)} {reason}")


def _gradients_again(
    case: Case, shift: Shift | None = None, seed: int | None = None
) -> list[Tensor | None]:
    done = case.subject.forward(shift, seed=seed)
    if done.error or len(done.outputs) != len(case.first.outputs):
        return []
    upstream = {
        i: seed if seed.shape == done.outputs[i].shape else torch.ones_like(done.outputs[i])
        for i, seed in case.upstream.items()
        if done.outputs[i].requires_grad
    }
    with tolerated(log, "a later backward pass", RuntimeError):
        return gradients(case.subject, done, upstream)
    return []


def _nonzero(grads: list[Tensor | None], mask: int) -> int:
    return union(1 << i for i in bits(mask) if i < len(grads) and magnitude(grads[i]) > 0)


def note_updated_copies(case: Case) -> None:
    """A training step may keep an average of the weights, or master weights, beside the model."""
    whole, read = case.whole_tape, union(call.live for call in case.contributing)
    stepped = (t for t in case.subject.tensors if id(t) in whole.stepped_with_grad)
    updated = union(w.leaf for w in whole.writes) | union(map(case.subject.bit, stepped))
    if whole.backwards:
        _note(case, updated & case.unexplained & ~read, "as only the update uses them")


def note_random_draws(case: Case) -> None:
    """Stochastic depth and LayerDrop skip a different layer in each draw."""
    left, supplied = case.unexplained, 0
    for seed in range(DRAWS if case.first.random else 0):
        if left & ~supplied:
            supplied |= _nonzero(_gradients_again(case, seed=seed), left)
    _note(case, supplied, "in this random draw, but there is one in others")


def note_routing(case: Case) -> None:
    """In a mixture of experts, a batch may choose only some of them."""
    left = case.unexplained
    choice = next(filter(_chooses, case.tape.calls), None) if left else None
    if choice:
        holders = (nn.ModuleList, nn.ModuleDict)
        groups = (m for m in case.subject.snapshot.modules if isinstance(m, holders))
        idle = union(_idle_members(case, group, choice, left) for group in groups)
        _note(case, idle, "in this batch, which was routed to other modules")


def _chooses(call: Call) -> bool:
    reads_integers = call.exit and not call.role and not call.inputs[0].dtype.is_floating_point
    return call.name in ops.CHOICES or reads_integers


def _idle_members(case: Case, group: nn.Module, choice: Call, left: int) -> int:
    """The members with no gradient, if others of their class have one and work side by side."""
    members = [(type(m), union(map(case.subject.bit, m.parameters()))) for m in group.children()]
    busy = [(cls, mask) for cls, mask in members if mask and not mask & case.no_gradient]
    working = union(mask for _, mask in busy)
    uses = [
        (call, value.live)
        for call in case.tape.calls
        for value in call.inputs
        if value.call is None and value.live & working
    ]
    stacked = any(
        call.live & working & ~mask for call, own in uses for _, mask in busy if own & mask
    )
    if not uses or stacked or (choice.index >= uses[-1][0].index and left & case.missing):
        return 0
    classes = {cls for cls, _ in busy}
    return union(mask for cls, mask in members if cls in classes and not mask & ~left)


def note_lost_constants(case: Case) -> None:
    """A constant has no derivative, so a loss on derivatives alone cannot train a bias."""
    left = case.unexplained
    if left:
        through = union(c.live for c in case.contributing if c.raw == "grad" and not c.lost)
        flat = union(1 << i for i in bits(left & through) if case.subject.tensors[i].ndim <= 1)
        _note(case, flat, "because it drops out of the derivative that the output is made of")


def note_zero_start(case: Case) -> None:
    """A zero initialisation, as in LoRA, holds the gradient back for one step or a few."""
    mask = case.unexplained & ~case.missing
    shift: dict[int, Tensor] = {}
    grads, supplied, steps = case.flow.gradients, 0, 0
    while mask & ~supplied and steps < STEPS:
        for i, grad in enumerate(grads):
            if grad is not None and is_plain(grad) and not (mask & ~supplied) >> i & 1:
                shift[i] = shift.get(i, case.subject.start(i)) - 1e-3 * grad.nan_to_num().sgn()
        grads = _gradients_again(case, shift)
        newly = _nonzero(grads, mask & ~supplied)
        if not newly:
            break
        supplied, steps = supplied | newly, steps + 1
    when = "one optimiser step" if steps == 1 else f"{steps} optimiser steps"
    _note(case, supplied, f"yet, but there is one after {when}")


def note_optimum(case: Case, mask: int, call: Call | None) -> None:
    """A perfect match has a zero gradient: every nudge moves every output the same way."""
    tensors = [case.subject.tensors[i] for i in bits(mask)]
    unset = any(isinstance(t, nn.Parameter) and not t.any() for t in tensors)
    shut = call is not None and call.name in (ops.CLAMPS if unset else ("relu",))
    if shut or (unset and case.numbers.numel() > 1) or not case.repeatable:
        return
    rises = falls = False
    moves = 0
    for seed in range(NUDGES):
        direction = case.subject.direction(mask, seed // 2 + 10)
        shift = case.subject.moved(direction, 0.02 * (-1) ** seed)
        numbers = case.subject.numbers(case.targets, shift)
        if numbers is None or numbers.shape != case.numbers.shape:
            return
        change = (numbers - case.numbers).nan_to_num(0, 0, 0)
        floor = 4 * case.epsilon * case.numbers.abs()
        moves += bool((change.abs() > floor).any())
        rises, falls = rises or bool((change > floor).any()), falls or bool((change < -floor).any())
    if moves > NUDGES // 2 and rises != falls and not (falls and unset):
        _note(case, mask, f"because the output is at a {'minimum' if rises else 'maximum'} there")


def note_fitted(case: Case, mask: int) -> None:
    """A loss is flat where the batch is already fitted. With other weights it has a slope."""
    fitted = mask and case.numbers.numel() == 1 and abs(float(case.numbers)) < FITTED
    if not (fitted and case.repeatable) or any(_is_shut(case, c) for c in case.contributing):
        return
    for seed in range(3):
        shift = case.subject.moved(case.subject.direction(mask, seed + 10), 4.0)
        grads = _gradients_again(case, shift)
        if grads and any(magnitude(grads[i]) > FITTED for i in bits(mask)):
            _note(case, mask, "because the loss is already next to zero on this batch")
            return


def _is_shut(case: Case, call: Call) -> bool:
    """A network whose activation gives only zeros may have a loss near zero for that reason."""
    outputs = case.summaries(call, outputs=True) if call.name in ops.CLAMPS and call.live else []
    return any(output.zeros == output.count for output in outputs)


def note_placeholder(case: Case, mask: int, call: Call) -> None:
    """`0 * p.sum()` computes no loss. It keeps `p` in the graph, for DDP or for an empty batch."""
    if call.name != "mul" or 0 not in call.constants or not case.watched & ~case.no_gradient:
        return
    adding = ops.RESHAPES | {"add", "sum", "mean", "getitem"}
    before = ancestors(call.inputs, lambda earlier: earlier.name not in adding)
    after = descendants([call]) & case.contributing
    if all(c.name in adding | ops.LAYERS for c in before) and all(
        c.name in adding | ops.SCALINGS for c in after
    ):
        _note(case, mask, f"because {call.label_and_line} is by 0, and only keeps the graph whole")


def note_initialised(case: Case, mask: int) -> None:
    """A layer such as ActNorm fits itself to its first batch, and so has no slope there."""
    written = union(write.leaf for write in case.tape.writes)
    _note(case, mask & written, "in this pass, which initialises from the batch")


def note_blank_input(case: Case, mask: int, call: Call) -> None:
    """A layer's weight gets no gradient from an input, or a first state, that is all zeros."""
    if call.name.endswith("_cell") and call.line is None:
        _note(case, mask, "in a single step from a zero state")
    if call.name not in ops.LAYERS or not call.inputs or call.inputs[0].sources:
        return
    data = call.inputs[0]
    origins = [data, *(value for call in ancestors([data]) for value in call.inputs)]
    given = [
        case.subject.snapshot.tensors[key].values
        for key, value in case.tape.outside.items()
        if value in origins and value.name
    ]
    if given and not any(magnitude(tensor) for tensor in given):
        _note(case, mask, "because the input is all zeros")


def note_cancelled_bias(case: Case, mask: int) -> None:
    """A bias before a normalisation or a softmax cancels. It is wasted, and harms nothing."""
    redundant = 0
    for i in bits(mask):
        value = case.tape.outside.get(id(case.subject.tensors[i]))
        users = [call for call in value.users if call.outputs] if value else []
        added = (
            all(c.name in ops.LAYERS | ops.SUMS for c in users) and value and len(value.shape) <= 1
        )
        named = "bias" in case.subject.names[i].rpartition(".")[2]
        partners = union(call.live for call in users) & ~mask & ~case.no_gradient
        if partners and (named or (added and value and not value.scalar)):
            redundant |= 1 << i
    _note(case, mask if redundant == mask else 0, "because a later operation cancels the shift")
