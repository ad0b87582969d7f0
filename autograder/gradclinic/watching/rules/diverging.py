"""Finds a loss that runs away, and says what made the steps too large."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from gradclinic.watching.record.events import Backward, OptimiserStep
from gradclinic.watching.record.sites import CallSite
from gradclinic.watching.rules.rule import Rule, Scene

# Harm is a loss this many times its first value. A runaway has grown by more, step after step.
HARM = 10
RUNAWAY = 1e4
STEPS = 3
# Their step is in proportion to the gradient.
_PROPORTIONAL = ("SGD", "ASGD")


@dataclass
class _Losses:
    # The first step's loss, and the number of that step.
    first: float = 0.0
    since: int = 0
    # How many entries its batch had, if passes are summed.
    entries: int = 0
    # The mean loss of each of the latest steps, and the losses since then.
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=STEPS))
    pending: float = 0.0
    count: int = 0
    summed: int = 0
    step: OptimiserStep | None = None


class Diverging(Rule):
    kind = "diverging"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.losses: dict[CallSite, _Losses] = defaultdict(_Losses)

    def backward(self, event: Backward) -> None:
        if event.loss is None:
            return
        losses = self.losses[event.site]
        losses.pending, losses.count = losses.pending + event.loss, losses.count + 1
        if (event.finite or event.scaled) and math.isfinite(event.loss):
            return
        values = list(losses.latest)
        rising = len(values) > 1 and values == sorted(values)
        if losses.step and rising and values[-1] > RUNAWAY * losses.first > 0:
            self._report(event.site, losses, losses.step)

    def step(self, event: OptimiserStep) -> None:
        for item in event.passes:
            losses = self.losses.get(item.site)
            if not losses or not losses.count:
                continue
            mean, count = losses.pending / losses.count, losses.count
            losses.pending, losses.count = 0.0, 0
            if not math.isfinite(mean):
                continue
            if losses.step is None or losses.step.updater is not event.updater:
                losses.first, losses.since, losses.entries = mean, self.ledger.step, 0
                losses.latest.clear()
            losses.latest.append(mean)
            losses.step = OptimiserStep(event.updater, event.site, [], event.rates)
            if count > 1:
                count = min(count, max(weight.fresh for weight in event.fed))
            losses.summed = 0 if item.weighted or count < 2 else count
            if losses.summed and event.updater.name in _PROPORTIONAL:
                self.note(
                    item.site, f"{self._sum(losses)}. Divide each by {count} if a mean is meant"
                )
                losses.entries = losses.entries or self._entries_in_batch()
                if self.strike(item.site, 1, self._has_risen(losses)):
                    self._report_harm(item.site, losses, losses.step)

    def _entries_in_batch(self) -> int:
        given = (slot.held for slot in self.scene.recording().outside)
        return max((tensor.numel() for tensor in given if not tensor.requires_grad), default=1) or 1

    def _has_risen(self, losses: _Losses) -> bool:
        """By more than a larger batch would raise a loss that is a sum."""
        if len(losses.latest) < STEPS or losses.first <= 0:
            return False
        rise = statistics.median(losses.latest) / losses.first
        return rise > HARM and rise > HARM * self._entries_in_batch() / losses.entries

    def _report_harm(self, site: CallSite, losses: _Losses, step: OptimiserStep) -> None:
        """A trained model's first loss may be far below its usual one, by the luck of a batch."""
        weights = step.updater.weights
        earlier = any(weight.first and weight.first.step < losses.since for weight in weights)
        if not (earlier or self.models.trained_elsewhere(weights)):
            self._report(site, losses, step)

    @staticmethod
    def _sum(losses: _Losses) -> str:
        return (
            f"the gradients of {losses.summed} losses are added up for each step, and not averaged"
        )

    def _report(self, site: CallSite, losses: _Losses, step: OptimiserStep) -> None:
        if any(weight.blamed for weight in step.updater.weights):
            return
        rise = f"the loss has risen from {losses.first:.3g} to {max(losses.latest):.3g}"
        if losses.summed and step.updater.name in _PROPORTIONAL:
            message = f"{self._sum(losses)}, so each step is {losses.summed} times as long: {rise}"
            self.tell(site, message, f"divide each loss by {losses.summed}", step.updater.weights)
        else:
            rate = step.highest_rate
            message = f"the steps of {step.updater.name}, at a rate of {rate:g}, overshoot: {rise}"
            remedy = "lower the rate, normalise the inputs and targets, or clip the gradient"
            self.tell(step.updater.site, message, remedy, step.updater.weights)
