"""Records a gather as a call that needs no other rank, so that its pass can be replayed.

The other ranks' parts are kept as data. This rank's own is a copy with no graph, as in the run.
"""

from typing import Any

import torch
from torch import Tensor

from gradclinic.watching.record.sites import Line
from gradclinic.watching.replay.call_log import CallLog
from gradclinic.watching.replay.recording import Recording

REMEDY = "put this rank's own tensor back in the list, or use torch.distributed.nn.all_gather"


def _with_own_part(whole: Tensor, own: Tensor, place: int) -> Tensor:
    parts = list(whole.reshape(-1, *own.shape))
    parts[place] = own.detach()
    return torch.stack(parts).view(whole.shape)


def record_gather(log: CallLog, filled: Any, own: Tensor, rank: int) -> None:
    """`filled` is what the collective has written into: one tensor, or one for each rank."""
    parts = [filled] if isinstance(filled, Tensor) else list(filled)
    for part in parts:
        log.slots.pop(id(part), None)
        log.memory.pop(part.untyped_storage(), None)
        log.outside(part).gathered = True
    part, place = (filled, rank) if isinstance(filled, Tensor) else (parts[rank], 0)
    if log.slot_of(own) and own.numel() and part.grad_fn is None:
        call = log.begin(lambda: _with_own_part, (part, own, place), {})
        call.cuts = own.requires_grad
        log.finish(call, part)


def gathering_lines(recording: Recording) -> set[Line | None]:
    return {call.line for call in recording.every if call.target() is _with_own_part}
