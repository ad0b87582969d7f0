"""Finds the first inf or NaN: its operation and line, and saves what is needed to replay it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclinic.watching.record import measure
from gradclinic.watching.record.events import Backward, Clear, OptimiserStep, Weight
from gradclinic.watching.record.guards import skips_bad_losses
from gradclinic.watching.record.singular import divisions_in, singular_between
from gradclinic.watching.record.sites import NOWHERE, CallSite, best, site_at, site_raised
from gradclinic.watching.replay import saved_step
from gradclinic.watching.replay.recording import Recording
from gradclinic.watching.rules.nonfinite_origin import origin_of, weights_with_nan
from gradclinic.watching.rules.rule import Rule, Scene

# Weights are copied before each step if they are few, and before the first steps if not too many.
MANY_ENTRIES = 2**27
EARLY_STEPS = 2
# So many overflows running are no longer the loss scale finding its level.
SKIPS = 30
BAD_SCALED_LOSSES, RARE, MOST = 3, 0.01, 0.5
# A run that skips so many at its end has stopped training.
LAST_LOSSES = 5
MAX_WITHHELD = 10


@dataclass
class _Suspect:
    """A step that was given finite gradients."""

    event: OptimiserStep
    number: int
    earlier: dict[int, Tensor] = field(default_factory=dict)


class _Withheld(NamedTuple):
    """A finding that is dropped if one of these weights gets a finite gradient again."""

    tell: Callable[[], None]
    weights: set[Weight]


class Nonfinite(Rule):
    kind = "nonfinite"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.done = False
        # A pass that gave inf or NaN, and has done no harm yet.
        self.pending: tuple[Backward, Recording] | None = None
        self.unchecked: _Suspect | None = None
        self.withheld: _Withheld | None = None

    def backward(self, event: Backward) -> None:
        if self.done:
            return
        bad_loss = event.loss is not None and not math.isfinite(event.loss)
        persistent = self._count_loss(event, bad_loss)
        if event.finite and not bad_loss:
            self.strike("skips", SKIPS, False)
            if self.withheld and not self.withheld.weights.isdisjoint(event.reached):
                self.withheld = None
                if self.pending and not self.ledger.updaters:
                    self._harmless("the weights are still finite")
            return
        if event.scaled and not bad_loss and event.new_scaler:
            return  # a new scaler has yet to find its level
        if self.pending and any(weight.fresh > 1 for weight in event.reached):
            return  # still the same accumulation
        self.pending = (event, self.scene.recording())
        spoilt = weights_with_nan(self.pending[1])
        reached = [t for weight in event.reached if (t := weight.tensor()) is not None]
        if self.withheld and (spoilt or not measure.all_finite(reached)):
            self.withheld.tell()
        elif persistent or self.strike("skips", SKIPS) or spoilt:
            self._explain(*self.pending)
        elif self._may_be_wanted_later():
            self.strikes["withheld"] += 1
            self.withheld = _Withheld(self._telling_of(*self.pending), set(event.reached))

    def _count_loss(self, event: Backward, bad: bool) -> bool:
        """Return whether so many have been inf or NaN that to skip them is no cure."""
        running = self.strike("loss", SKIPS, bad)
        if not bad:
            return False
        self.strikes["losses"] += 1
        # The loss is read before it is scaled, so no lower scale will mend it.
        least, share = (BAD_SCALED_LOSSES, RARE) if event.scaled else (SKIPS, MOST)
        return running or self.strikes["losses"] >= max(least, share * event.number)

    def _may_be_wanted_later(self) -> bool:
        """No event comes before an update by hand, or says that a run will skip to its end."""
        due = not self.ledger.updaters or self.strikes["loss"] == LAST_LOSSES
        return due and self.strikes["withheld"] < MAX_WITHHELD

    def clear(self, event: Clear) -> None:
        if self.pending and any(self.pending[0] in w.passes.values() for w in event.lost):
            if any(weight.reached and not weight.updaters for weight in event.lost):
                return  # they may have been copied to master weights
            self._harmless("it was cleared before any step")

    def _harmless(self, why: str) -> None:
        assert self.pending
        event, self.pending = self.pending[0], None
        if not event.scaled or not math.isfinite(event.loss or 0):
            what = "gradient" if math.isfinite(event.loss or 0) else "loss"
            self.note(event.site, f"the {what} was inf or NaN at step {event.step}, but {why}")

    def step(self, event: OptimiserStep) -> None:
        if self.done:
            return
        if event.skipped:
            if self.pending:
                self._harmless("the GradScaler skipped that step")
            return
        finite = math.isfinite(event.size) or all(math.isfinite(w.size) for w in event.fed)
        if self.pending and event.fed:
            if not finite or not math.isfinite(self.pending[0].loss or 0):
                self._explain(*self.pending)
                return
            # Master weights may have been given it, but then this gradient would not be finite.
            passed_over = self.pending[0] is not self.ledger.latest and not event.passes
            if passed_over or event.updater in self.pending[0].updaters:
                self._harmless("the step did not use it")
        if not finite and not event.passes and self._explain_taken_gradient(event.site):
            return
        if not finite:
            bad = [weight for weight in event.fed if not math.isfinite(weight.size)]
            message = (
                "the gradient was finite after the backward pass, and is inf or NaN by this step"
                if self.ledger.passes
                else "the gradient that the script has put into .grad for this step is inf or NaN"
            )
            made = event.passes[-1].site if event.passes else NOWHERE
            edit = (
                singular_between(made.lines[0], event.site.lines[0])
                if made and event.site
                else None
            )
            remedy = "look at what the script does to .grad"
            self._telling(best(site_at(edit), event.site), message, remedy, bad)()
            return
        self.unchecked = _Suspect(event, self.ledger.step)
        updater = event.updater
        if updater.is_small or (updater.steps < EARLY_STEPS and updater.entries <= MANY_ENTRIES):
            tensors = [t for weight in event.fed if measure.is_ordinary(t := weight.tensor())]
            where = {} if updater.is_small else {"device": "cpu"}
            self.unchecked.earlier = {id(t): t.detach().to(copy=True, **where) for t in tensors}

    def after_step(self, event: OptimiserStep) -> None:
        suspect = self.unchecked
        if not self.done and suspect and suspect.event is event and suspect.earlier:
            self.unchecked = None
            self._check_step(suspect)

    def _check_step(self, suspect: _Suspect) -> bool:
        weights = [weight for weight in suspect.event.fed if weight.tensor() is not None]
        sizes = measure.sizes([weight.tensor() for weight in weights])
        bad = [
            weight for weight, size in zip(weights, sizes, strict=True) if not math.isfinite(size)
        ]
        if suspect.earlier:  # a weight may hold -inf on purpose, as a mask
            old = (suspect.earlier.get(id(weight.tensor())) for weight in bad)
            bad = [w for w, t in zip(bad, old, strict=True) if t is None or measure.all_finite([t])]
        if not bad:
            return False
        updater, dtype = suspect.event.updater, bad[0].tensor().dtype
        message = f"from finite gradients, this step of {updater.name} made the weights inf or NaN"
        remedy = "lower the rate, and look at the optimiser's settings and state"
        site = best(suspect.event.site, updater.made)
        if made := suspect.event.trap and suspect.event.trap.first():
            message = (
                f"from finite gradients, the step of {updater.name} on {site} made the weights inf "
                f"or NaN, and the first such value came out of this line's {made[1]}"
            )
            site, remedy = (
                site_at(made[0]),
                "keep a divisor from zero, and a root's argument from below it",
            )
        elif divisions := divisions_in(updater.optimizer()):
            places = ", ".join(str(site_at(line)) for line in divisions)
            remedy = f"keep the divisor from zero, with an epsilon or a test, on {places}"
            if len(divisions) == 1:
                message = (
                    f"from finite gradients, the step of {updater.name} on {site} made the weights "
                    "inf or NaN, and this is its one division that nothing keeps from zero"
                )
                site = site_at(divisions[0])
        eps = getattr(updater.optimizer(), "defaults", {}).get("eps")
        if isinstance(eps, float) and torch.tensor(eps, dtype=dtype, device="cpu") == 0:
            name = str(dtype).removeprefix("torch.")
            message += f": its eps of {eps:g} is 0 in {name}, so it divides by zero"
            remedy = "keep the weights in float32 and use torch.autocast, or raise eps to 1e-4"
            site = best(updater.made, site)
        recording = self.scene.recording() if suspect.earlier else None
        self._telling(site, message, remedy, bad, recording, suspect.earlier, step=suspect.number)()
        return True

    def _explain_taken_gradient(self, site: CallSite) -> bool:
        """For one that the script took with `torch.autograd.grad`."""
        log = self.scene.recorder.log
        taken = [call for call in log.calls if call.target() is torch.autograd.grad]
        if taken and taken[-1].inputs:
            recording = Recording(log.calls, taken[-1].inputs[0], log.other_generators)
            event = Backward(self.ledger.passes, self.ledger.step, site)
            self._explain(event, recording, sure=False)
        return self.done

    def _explain(self, event: Backward, recording: Recording, sure: bool = True) -> None:
        if not (self.unchecked and self._check_step(self.unchecked)):
            self._telling_of(event, recording, sure)()

    def _telling_of(
        self, event: Backward, recording: Recording, sure: bool = True
    ) -> Callable[[], None]:
        """Unless it is `sure` that there was an inf or NaN, only the replay can show one."""
        origin = origin_of(event, recording, self.scene)
        if not (sure or origin.replayed):
            return lambda: None
        bad = [weight for weight in event.reached if not math.isfinite(weight.size)]
        site = best(origin.site, event.site)
        return self._telling(site, origin.message, origin.remedy, bad, recording, **origin.more)

    def _telling(
        self,
        site: CallSite,
        message: str,
        remedy: str,
        weights: list[Weight],
        recording: Recording | None = None,
        earlier: dict[int, Tensor] | None = None,
        **more: Any,
    ) -> Callable[[], None]:
        """Copy the step as it is now. What is returned saves that, and reports the finding."""
        step = more.setdefault("step", self.pending[0].step if self.pending else self.ledger.step)
        data = None
        with self._saving():
            if recording and recording.calls:
                data = saved_step.contents(recording, step, earlier or {})

        def tell() -> None:
            self.done, self.pending, self.unchecked, self.withheld = True, None, None, None
            rank = "" if self.scene.rank() is None else f"-rank{self.scene.rank()}"
            with self._saving():
                if data:
                    stem = f"gradclinic-step{step}{rank}"
                    more["saved"] = str(saved_step.write(data, self.scene.folder, stem))
            self.tell(site, message, remedy, weights, **more)

        return tell

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.scene.note(f"the step with the first inf or NaN could not be saved: {error}")

    def _skips_the_last(self, latest: Backward) -> bool:
        """The loop goes on past a bad loss, and it was training just before the end."""
        unused = self.pending and self.pending[0] is latest and self.strikes["loss"] <= 1
        recent = len(self.scene.recorder.log.calls) <= 2 * self.scene.recorder.log.most_calls
        trained = self.ledger.step and (unused or (latest.users and recent))
        return bool(trained) and skips_bad_losses(latest.site)

    def finish(self, error: BaseException | None) -> None:
        """A script often stops at a NaN of its own accord, or at an error that the NaN causes."""
        if self.withheld:
            self.withheld.tell()
        if self.done or (self.unchecked and self._check_step(self.unchecked)):
            return
        if not error and (latest := self.ledger.latest) and self._skips_the_last(latest):
            return
        if self.pending and not self.pending[0].scaled:
            self._explain(*self.pending)
            return
        log = self.scene.recorder.log
        value, slot = log.last_scalar or (None, None)
        loss = value.item() if value is not None and measure.is_ordinary(value) else 0.0
        event = Backward(self.ledger.passes, self.ledger.step, site_raised(error))
        if slot and slot.call and isinstance(loss, float) and not math.isfinite(loss):
            event.loss, event.site = loss, best(site_at(slot.call.line), event.site)
            self._explain(event, Recording(log.calls, slot, log.other_generators))
        elif isinstance(error, ValueError | RuntimeError | AssertionError):
            calls = [call for call in log.calls if call.outputs]
            recording = Recording(calls, None, log.other_generators)
            if self.scene.failed or recording.calls:
                self._explain(
                    event, self.scene.recording() if self.scene.failed else recording, False
                )
