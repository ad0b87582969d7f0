"""Finds where the inf or NaN of one pass came from: an operation, the batch or a weight."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, distributed, nn

from gradclinic.diagnosis.checks.case import Case
from gradclinic.watching.record import measure
from gradclinic.watching.record.events import Backward
from gradclinic.watching.record.parts import parameters_of, parts_of
from gradclinic.watching.record.singular import singular_before, singular_between
from gradclinic.watching.record.sites import (
    NOWHERE,
    CallSite,
    Line,
    site_at,
    site_here,
    visible_variables,
)
from gradclinic.watching.record.statements import statement_storing
from gradclinic.watching.replay import gathers
from gradclinic.watching.replay.examine import AnotherLoss, NotReplayable, examined
from gradclinic.watching.replay.recording import Recording, Slot
from gradclinic.watching.results import SEE_OTHER_RANK
from gradclinic.watching.rules.rule import Scene, carried_over, site_of

MAX_MAKERS = 3
MAX_OUTPUTS = 8
_IN_RANGE = "keep a divisor from zero, and a root's or logarithm's argument in range"


@dataclass
class NonfiniteOrigin:
    site: CallSite
    message: str
    remedy: str
    # Running the pass again showed it.
    replayed: bool = False
    more: dict[str, Any] = field(default_factory=dict)


def weights_with_nan(recording: Recording) -> list[Tensor]:
    held = [slot.held for slot in recording.outside if slot.held.requires_grad]
    tensors = [*(p for module in recording.modules for p in parameters_of(module)), *held]
    tensors = [t for t in tensors if measure.is_ordinary(t) and not nn.parameter.is_lazy(t)]
    sizes = measure.sizes(tensors)
    return [tensor for tensor, size in zip(tensors, sizes, strict=True) if math.isnan(size)]


def origin_of(event: Backward, recording: Recording, scene: Scene) -> NonfiniteOrigin:
    if found := _in_weights(event, recording, scene) or _in_batch(event, recording, scene):
        return found
    if found := _in_buffers(recording) or _in_other_ranks(recording):
        return found
    try:
        if not scene.replay:
            raise NotReplayable("replaying is switched off")
        case = _replayed(recording, event.loss, scene.ledger.models.names())
        for entry in case.entries:
            if (finding := entry.finding).kind == "nonfinite":
                more = carried_over(finding)
                warning = scene.nan_warnings.in_modules(event.number)
                given = case.summaries(entry.call) if entry.call else []
                if warning and not all(item.finite for item in given):
                    message = (
                        f'this line gave the warning "{warning.text}". On {site_of(finding)}, '
                        + finding.message
                    )
                    return NonfiniteOrigin(warning.site, message, _IN_RANGE, True)
                return NonfiniteOrigin(
                    site_of(finding), finding.message, finding.remedy, True, more
                )
        reason = "repeating the forward pass did not show it"
        if recording.modules and not recording.loss and event.loss is not None:
            reason = "the modules do not show it, and the loss's own calls were not recorded"
        elif math.isfinite(event.loss or 0) and _is_averaged(event, scene):
            message = (
                "the gradient is inf or NaN, but not when this rank's pass is repeated alone and "
                "without backward hooks: DDP has brought it from another rank, or a hook made it"
            )
            hooks = "If no rank has one, look at the gradient hooks and DDP's communication hook"
            return NonfiniteOrigin(NOWHERE, message, f"{SEE_OTHER_RANK}. {hooks}")
    except NotReplayable as error:
        reason = str(error)
    what = "gradient" if math.isfinite(event.loss or 0) else "loss"
    message = f"the {what} is inf or NaN. Its operation was not found, because {reason}"
    return NonfiniteOrigin(NOWHERE, message, "load the saved step, and give it to diagnose")


def _is_averaged(event: Backward, scene: Scene) -> bool:
    several = scene.rank() is not None and distributed.get_world_size() > 1
    return several and any(weight.wrapped for weight in event.reached)


def _replayed(recording: Recording, loss: float | None, names: dict[int, str]) -> Case:
    """A model with a state of its own may give another loss, and yet the same inf or NaN."""
    try:
        return examined(recording, loss, names)
    except AnotherLoss:
        case = examined(recording, None, names)
        if any(entry.finding.kind == "nonfinite" for entry in case.entries):
            return case
        raise


def _in_weights(event: Backward, recording: Recording, scene: Scene) -> NonfiniteOrigin | None:
    if not (spoilt := weights_with_nan(recording)):
        return None
    models = scene.ledger.models
    names, owner = (
        models.listed(map(scene.ledger.weight, spoilt)),
        models.owners().get(id(spoilt[0])),
    )
    site = models.of(owner).made if owner is not None and not event.number else NOWHERE
    for updater in scene.ledger.weight(spoilt[0]).updaters:
        if updater.stepped_at and not site:  # the step itself has been cleared of it
            site = site_at(singular_between(updater.stepped_at.lines[0], None))
    if scene.ledger.updated_at and not site:
        message = f"this update by hand has left NaN in {names}, from a finite gradient"
        return NonfiniteOrigin(scene.ledger.updated_at, message, _IN_RANGE, True)
    remedy = "initialise every weight, and look at whatever changes them between steps"
    return NonfiniteOrigin(site, f"{names} held NaN before this forward pass began", remedy, True)


def _in_buffers(recording: Recording) -> NonfiniteOrigin | None:
    """A running statistic or a codebook that one line of the user's module has spoilt."""
    for module in recording.parts:
        for name, buffer in module.named_buffers(recurse=False):
            if not measure.is_ordinary(buffer) or not math.isnan(
                measure.sizes([buffer.float()])[0]
            ):
                continue
            before = (old for call in recording.calls for new, old in call.buffers if new is buffer)
            if not any(old.isnan().any() for old in before):
                continue
            stored = statement_storing([name], NOWHERE, [module])
            makers = [item.line for item in singular_before(stored.lines, False)]
            if stored and len(makers) == 1:
                message = (
                    f"{type(module).__name__}.{name} held NaN before this forward pass. It is set "
                    f"on {stored}, and this is the one line on the way there that can make them"
                )
                return NonfiniteOrigin(site_at(makers[0]), message, "keep the divisor from zero")
    return None


def _in_other_ranks(recording: Recording) -> NonfiniteOrigin | None:
    if not (line := gathers.line_given_nan(recording)):
        return None
    message = "this line takes in a NaN that another rank has made, and that was gathered from it"
    return NonfiniteOrigin(site_at(line), message, SEE_OTHER_RANK)


def _in_batch(event: Backward, recording: Recording, scene: Scene) -> NonfiniteOrigin | None:
    for slot in recording.outside:
        held, line = slot.held, recording.line_of(slot)
        if not measure.is_dense(held) or slot.computed or slot.gathered:
            continue
        nans = int(held.isnan().sum())
        # An inf may be a mask, unless a line is found that makes one by accident.
        if not (count := nans or int(held.isinf().sum())):
            continue
        shape, what = tuple(held.shape), "NaN" if nans else "inf"
        holds = (
            f"a tensor of shape {shape} holds {what}, at {count} of its entries, when "
            f"{site_at(line)} takes it in"
        )
        if warning := scene.nan_warnings.about_batch(event.number):
            message = f'{holds}. Before that, this line gave the warning "{warning.text}"'
            return NonfiniteOrigin(warning.site, message, _IN_RANGE)
        if nans and (found := _in_blind_calls(scene)):
            return found
        makers = _makers(line, shape[:1] in ((), (1,)), scene) if line else []
        if len(makers) == 1 or (nans and 0 < len(makers) <= MAX_MAKERS):
            others = " or ".join(str(site_at(other)) for other in makers[1:])
            message = f"{holds}. Unless the data came with them, this line made them"
            message += f", or else {others} did" if others else ""
            message += ": no other on the way there has an operation that can"
            return NonfiniteOrigin(site_at(makers[0]), message, _IN_RANGE)
        if nans:
            message = (
                f"a tensor of shape {shape} that this line takes in already holds NaN, at "
                f"{count} of its entries"
            )
            remedy = "clean the data, or the code that prepares it: a mask after it is too late"
            return NonfiniteOrigin(site_at(line), message, remedy)
    return None


def _in_blind_calls(scene: Scene) -> NonfiniteOrigin | None:
    """A module that was run with gradients off, for a target, may have made it."""
    for call in list(scene.recorder.log.blind.values()) if scene.replay else ():
        if call.target() is None or not measure.all_finite(
            [slot.held.float() for slot in call.inputs]
        ):
            continue
        call.outputs = [Slot() for _ in range(MAX_OUTPUTS)]
        try:
            case = examined(Recording([call], None, None), None, scene.ledger.models.names())
        except NotReplayable:
            continue
        if any(output.isnan().any() for output in case.first.outputs):
            for finding in (e.finding for e in case.entries if e.finding.kind == "nonfinite"):
                more = carried_over(finding)
                return NonfiniteOrigin(
                    site_of(finding), finding.message, finding.remedy, True, more
                )
    return None


def _makers(line: Line, lone: bool, scene: Scene) -> list[Line]:
    """The earlier lines that can have made it, and are not seen to have been given one."""
    values = visible_variables()

    def finite(names: set[str]) -> list[bool]:
        arrays = [v for name in names if type(v := values.get(name)) is np.ndarray]
        tensors = [v for name in names if type(v := values.get(name)) is Tensor]
        sizes = measure.sizes(
            [t for t in tensors if measure.is_ordinary(t) and t.is_floating_point()]
        )
        return [
            *map(math.isfinite, sizes),
            *(bool(np.isfinite(a).all()) for a in arrays if a.dtype.kind == "f"),
        ]

    models, trained = scene.ledger.models, scene.recording().modules
    blind = (m for m in models.roots() if models.of(m).blind_at and m not in trained)
    teachers = {type(part).__name__ for module in blind for part in parts_of(module)}
    found = [
        item.line
        for item in singular_before([line, *site_here().lines[1:]], lone, teachers)
        if all(finite(item.reads)) and not (finite(item.writes) and all(finite(item.writes)))
    ]
    return sorted(found)
