"""Finds steps that change nothing: the update rounds away, or the rate has gone to nothing."""

from dataclasses import dataclass, replace

import torch

from gradclinic.diagnosis.checks.harmless import FITTED
from gradclinic.watching.record.events import OptimiserStep, Updater, Weight
from gradclinic.watching.record.sites import NOWHERE, CallSite, best
from gradclinic.watching.record.slips import update_that_misses
from gradclinic.watching.record.statements import outer_loop_counting, statement_setting_rate
from gradclinic.watching.rules.rule import Rule, Scene
from gradclinic.watching.rules.schedule_unit import BY_EPOCH
from gradclinic.watching.rules.stuck import tell_too_narrow

# The update rounds away if fewer than this share of the entries move, so many times running.
MOVING = {True: 0.3, False: 0.05}
TIMES = 8
# A rate is dead at this share of its peak.
DEAD = 1e-4
DEAD_STEPS = 20
DEAD_STEPS_AT_ONCE, SHARE_AT_ONCE = 200, 0.8
# The lower it ends, the fewer dead steps are too many: their number, and their share of the run.
TOO_LONG = {DEAD: (DEAD_STEPS, 0.5), 1e-8: (10, 0.15)}
# A gradient that has shrunk by this much has done its work.
CONVERGED = 1e-2
# A gradient, and a rate, that are next to zero.
FAINT, TINY_RATE = 1e-5, 1e-6


@dataclass
class _Progress:
    steps: int = 0
    rate: float = 0.0
    first_rate: float = 0.0
    peak: float = 0.0
    rose: bool = False
    # The latest step's rate was below the one before.
    falling: bool = False
    # The latest steps with a dead rate, and the run's step at which they began.
    dead: int = 0
    since: int = 0
    largest_gradient: float = 0.0
    converged: bool = False
    has_moved: bool = False
    # It goes back to earlier optimisers, whose rates may have been separate trials.
    inherited: bool = False
    # For an optimiser that is not torch's: some entry has changed, and else the line to blame.
    stirred: bool = False
    miss: tuple[CallSite, list[Weight]] | None = None
    # A note that its updates round away, unless the run goes on to show harm to these weights.
    doubt: tuple[str, list[Weight]] | None = None
    # A finding that its gradient is too faint, unless another says why or the weights move later.
    faint: tuple[str, list[Weight]] | None = None
    # A finding that its rate is too low, unless it is the start of a search for a good one.
    slow: tuple[CallSite, str, list[Weight], int] | None = None


class Stalled(Rule):
    kind = "stalled"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.progress: dict[Updater, _Progress] = {}

    def after_step(self, event: OptimiserStep) -> None:
        updater, rates = event.updater, [rate for rate in event.rates if rate is not None]
        if event.skipped or not event.fed or not rates:
            return
        if updater not in self.progress and (old := self._succeeded_by(updater)):
            self.progress[updater] = replace(self.progress.pop(old), inherited=True)
        if updater not in self.progress:
            for old in [old for old in self.progress if old.optimizer() is None]:
                self._report_slow(self.progress[old])
                self._judge_rate(old, self.progress.pop(old))
            self.progress[updater] = _Progress(peak=updater.rate_before_loading)
        state, rate = self.progress[updater], max(rates)
        if 0 < updater.steps_before_loading == updater.steps - 1 and state.rate == state.peak:
            state.peak = state.first_rate  # it is put back after a search for the best rate
        state.first_rate = state.first_rate or rate
        state.rose |= bool(state.steps) and rate > state.rate
        state.falling = rate < state.rate
        state.steps, state.rate, state.peak = state.steps + 1, rate, max(state.peak, rate)
        state.since = state.since if state.dead else self.ledger.step
        state.dead = state.dead + 1 if rate <= DEAD * state.peak else 0
        size = event.size
        state.largest_gradient = max(state.largest_gradient, size)
        state.converged = size < CONVERGED * state.largest_gradient
        if state.peak and state.dead >= max(DEAD_STEPS_AT_ONCE, SHARE_AT_ONCE * state.steps):
            self._judge_rate(updater, state)
        if event.changes and not state.has_moved and rate:
            self._check_rounding(event, state)
        if state.steps == DEAD_STEPS_AT_ONCE and state.peak == state.first_rate:
            self._report_slow(state)

    def _succeeded_by(self, new: Updater) -> Updater | None:
        """A script may set the rate by making its optimiser again, for each epoch."""
        same = (
            u for u in self.progress if new.made and u.made == new.made and u.weights == new.weights
        )
        return next((old for old in same if old.last_step < new.made_at and not old.schedule), None)

    def finish(self, error: BaseException | None) -> None:
        for updater, state in self.progress.items():
            self._report_slow(state)
            if state.miss and not state.stirred:
                message = f"{updater.name} has not changed any weight in its {state.steps} steps"
                remedy = "update in place: p.sub_(update) or p -= update, not p = p - update"
                self.tell(state.miss[0], message, remedy, state.miss[1], kind="unapplied", step=0)
            if state.doubt and not any(weight.blamed for weight in state.doubt[1]):
                self.note(updater.site, state.doubt[0])
            if state.faint and not (error or state.has_moved or state.steps < DEAD_STEPS):
                self._report_faint(updater, *state.faint)
            if state.peak or not error:
                self._judge_rate(updater, state)

    def _report_slow(self, state: _Progress) -> None:
        if state.slow and not state.has_moved:
            (site, message, weights, step), state.slow = state.slow, None
            remedy = "raise the rate, or rescale the weights, or use float64"
            self.tell(site, message, remedy, weights, step=step)

    def _report_faint(self, updater: Updater, message: str, weights: list[Weight]) -> None:
        # Weights that were trained before may have nothing left to learn.
        new = all(weight.first and weight.first.number >= updater.born for weight in weights)
        if new and not any(weight.blamed for weight in weights):
            remedy = "rescale the data or the loss so that it is near 1, or raise the rate"
            self.tell(updater.site, message, remedy, weights, step=0)

    def _check_rounding(self, event: OptimiserStep, state: _Progress) -> None:
        changes = [change for change in event.changes if change.rate]
        pushed = [(change.gradient != 0) & change.gradient.isfinite() for change in changes]
        count = sum(int(mask.sum()) for mask in pushed)
        if not count:
            return
        pairs = zip(changes, pushed, strict=True)
        moved = sum(int(((c.after != c.before) & mask).sum()) for c, mask in pairs) / count
        dtype = max(changes, key=lambda change: len(change.before)).weight.tensor().dtype
        narrow = dtype in (torch.float16, torch.bfloat16)
        state.has_moved = moved >= MOVING[narrow]
        state.stirred |= moved > 0
        # A warm-up by epochs keeps its first rate for a whole one.
        schedule = event.updater.schedule
        cold = schedule and not schedule.steps and state.peak < 0.01 * schedule.full_rate
        warming, state.rose = state.rose or cold, False
        weights = [change.weight for change in changes]
        stuck = not (state.has_moved or warming or state.converged or state.dead)
        stuck = stuck and not any(weight.blamed for weight in weights)
        if not self.strike(event.updater, TIMES, stuck):
            return
        name = str(dtype).removeprefix("torch.")
        message = (
            f"at a rate of {state.rate:g}, the update is too small for {name} weights to hold: "
            f"{1 - moved:.0%} of the entries that have a gradient come out of the step unchanged"
        )
        if not event.updater.standard and not (narrow or state.stirred):
            site = best(update_that_misses(event.updater.optimizer()), event.site)
            state.miss = (site, weights)
        elif not event.updater.standard:
            state.doubt = (f"{message}. That is harmless if it carries the rest over", weights)
        elif narrow:
            tell_too_narrow(self, self.models.narrowed(weights), event.updater, message, weights)
        elif _is_at_rest(event, state) and self.models.trained_elsewhere(weights):
            state.doubt = (f"{message}. They may have nothing left to learn", weights)
        elif state.largest_gradient > FAINT or state.rate < TINY_RATE:
            site = best(_resumed_at(event.updater, state), event.updater.site)
            state.slow = state.slow or (site, message, weights, self.ledger.step)
            if state.rate >= TINY_RATE:
                self._report_slow(state)
        else:
            state.faint = (
                f"{message}. The gradient's norm is at most {state.largest_gradient:.1g}",
                weights,
            )

    def _judge_rate(self, updater: Updater, state: _Progress) -> None:
        if state.converged or not any(
            state.rate <= depth * state.peak and state.dead >= max(steps, share * state.steps)
            for depth, (steps, share) in TOO_LONG.items()
            if depth < DEAD or not state.inherited
        ):
            return
        schedule = updater.schedule
        if schedule and schedule.resumed and state.falling and state.rate > 1e-12 * state.peak:
            return  # this job is the last stretch of a longer run
        site: CallSite = best(schedule.planned, updater.site) if schedule else updater.site
        if not schedule and state.peak:
            site = best(statement_setting_rate(updater.stepped_at), site)
        fell = (
            f"fell from {state.peak:g} to {state.rate:.2g} and has been dead"
            if state.peak
            else "has been 0"
        )
        message = f"the rate {fell} for {state.dead} of the {state.steps} steps of {updater.name}"
        remedy = "give the schedule the run's real length, in the unit in which it is stepped"
        if not schedule and state.peak:
            remedy = "let it fall more slowly, or keep it above a floor"
        elif not schedule:
            remedy = "give the optimiser a rate above 0"
        if resumed := _resumed_at(updater, state):
            message += ", ever since this line loaded a state from the end of a schedule"
            site, remedy = resumed, "load the weights alone, or set the rate and the schedule anew"
        elif schedule and schedule.falls:
            message += ": what it is given here is taken as the number of the epoch"
            site, remedy = best(schedule.stepped_at, site), "call its step() with no argument"
        elif schedule and (times := schedule.steps / state.steps) >= 1.8:
            message += f". {schedule.kind.__name__} is stepped {times:.0f} times for each of them"
            site, remedy = best(schedule.stepped_at, site), "step the scheduler once after step()"
        elif schedule and schedule.steps >= 0.9 * state.steps:
            message += f". {schedule.kind.__name__} is stepped at every batch"
            in_epochs = outer_loop_counting(schedule.made, schedule.length, schedule.stepped_at)
            if in_epochs or issubclass(schedule.kind, BY_EPOCH):
                site, remedy = best(schedule.stepped_at, site), "step the scheduler once an epoch"
        elif schedule and not schedule.steps:
            message += f". {schedule.kind.__name__} is never stepped"
            remedy = "call scheduler.step() after optimizer.step()"
        elif schedule and schedule.plateau:
            if schedule.plateau.improved:
                self.note(site, f"{message}. The run could have stopped there")
                return
            message += ". To the scheduler, its metric has never been better than at first"
            remedy = 'pass mode="max" for a metric that should rise, and "min" for a loss'
        if schedule:
            schedule.blamed = True
        self.tell(site, message, remedy, step=state.since)


def _is_at_rest(event: OptimiserStep, state: _Progress) -> bool:
    """Whether the loss or its gradient is next to zero, at a rate that is not."""
    loss = event.passes[-1].loss if event.passes else None
    fitted = loss is not None and abs(loss) < FITTED
    return (fitted or state.largest_gradient <= FAINT) and state.rate >= TINY_RATE


def _resumed_at(updater: Updater, state: _Progress) -> CallSite:
    """The line that loaded a state, if the rate has been dead from then on."""
    loaded = best(updater.schedule.loaded_at if updater.schedule else NOWHERE, updater.loaded_at)
    return loaded if state.dead >= state.steps - 1 else NOWHERE
