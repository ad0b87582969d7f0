"""Records a gather as a call that needs no other rank, so that its pass can be replayed.

The other ranks' parts are kept as data. This rank's own has a graph if it had one in the run.
"""

from typing import Any

import torch
from torch import Tensor

from gradclinic.watching.record.patches import RAISED
from gradclinic.watching.record.sites import Line
from gradclinic.watching.replay.call_log import EARLY_PASSES, CallLog
from gradclinic.watching.replay.recording import Recording

REMEDY = (
    "put this rank's own tensor back in the list, or gather with gradients: "
    "an autograd.Function whose backward sums over the ranks, or sync_grads=True in Lightning"
)


def _with_own_part(whole: Tensor, own: Tensor, place: int, keeps_graph: bool) -> Tensor:
    parts = list(whole.reshape(-1, *own.shape))
    parts[place] = own if keeps_graph else own.detach()
    return torch.stack(parts).view(whole.shape)


def record_gather(log: CallLog, filled: Any, own: Tensor, group: Any) -> None:
    """`filled` is what the collective has written into: one tensor, or one for each rank."""
    if filled is RAISED or (rank := torch.distributed.get_rank(group)) < 0:
        return
    parts = [filled] if isinstance(filled, Tensor) else list(filled)
    for part in parts:
        log.slots.pop(id(part), None)
        log.memory.pop(part.untyped_storage(), None)
        slot = log.outside(part)
        slot.gathered, slot.computed = True, False
        if log.passes < EARLY_PASSES:  # it may be filled again before those are replayed
            slot.held = slot.held.clone()
    part, place = (filled, rank) if isinstance(filled, Tensor) else (parts[rank], 0)
    log.outside(part).own = slice(place * own.numel(), (place + 1) * own.numel())
    if log.slot_of(own) and own.numel():
        call = log.begin(lambda: _with_own_part, (part, own, place, part.grad_fn is not None), {})
        call.cuts = own.requires_grad
        log.finish(call, part)


def gathering_lines(recording: Recording) -> set[Line | None]:
    return {call.line for call in recording.every if call.target() is _with_own_part}


def line_given_nan(recording: Recording) -> Line | None:
    """Where a NaN from another rank is first used, if this rank's own parts have none."""
    spoilt = [slot for slot in recording.outside if slot.gathered and slot.held.isnan().any()]
    if not spoilt or any(s.own and s.held.flatten()[s.own].isnan().any() for s in spoilt):
        return None
    return recording.line_of(spoilt[0])
