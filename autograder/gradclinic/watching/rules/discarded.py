"""Finds a backward pass whose gradient is cleared before anything has used or read it."""

from typing import NamedTuple

from gradclinic import torch_compat
from gradclinic.watching.record.events import Backward, Clear, OptimiserStep, Updater, Weight
from gradclinic.watching.record.guards import abandons_a_batch
from gradclinic.watching.record.measure import is_ordinary, samples
from gradclinic.watching.record.sites import CallSite, best
from gradclinic.watching.record.slips import named_but_not_called
from gradclinic.watching.record.syntax import is_outside_loop
from gradclinic.watching.rules.rule import Rule, Scene

TIMES = 3
# A site whose passes go unused is listened to so many times, for a script that reads `.grad`.
LISTENS = 200
MANY = 6
SHORT_GAP = 5


class _Loss(NamedTuple):
    backward: Backward
    cleared_at: CallSite
    weights: list[Weight]
    # An optimiser that it does not reach has stepped since, as if it had.
    meant_for: Updater | None
    # It was added to the gradient of the last step, which had yet to be cleared.
    on_old_gradient: bool


class Discarded(Rule):
    kind = "discarded"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # For each optimiser, what it has lost since its last step, by the site of the pass.
        self.lost: dict[Updater, dict[CallSite, _Loss]] = {}
        self.listens: dict[CallSite, int] = {}
        # By site, the optimisers that had already stepped once when its first pass came.
        self.late_for: dict[CallSite, set[Updater]] = {}
        # By the line of a step, the most passes that it has applied at once.
        self.most: dict[CallSite, int] = {}
        # The sites of the passes that some step has used.
        self.used: set[CallSite] = set()
        self.reported: set[CallSite] = set()
        # By a line that left a step with nothing: the latest pass that it cleared, and the gap.
        self.emptied: dict[CallSite, tuple[int, int]] = {}
        self.few: dict[CallSite, tuple[OptimiserStep, _Loss, set[CallSite]]] = {}
        self.waiting: list[tuple[OptimiserStep, set[CallSite], int, list[_Loss]]] = []

    def before_backward(self, event: Backward) -> None:
        # Only now is it known that no other optimiser used them either.
        if self.waiting:
            self._judge_waiting()
        event.listen |= self.listens.get(event.site, 0) > 0

    def backward(self, event: Backward) -> None:
        if event.site not in self.late_for:
            self.late_for[event.site] = {u for u in event.updaters if u.steps == 1}
        if event.listen and event.site in self.listens:
            self.listens[event.site] -= 1

    def clear(self, event: Clear) -> None:
        if event.lost:
            self._check_same_tail(event)
        for weight in event.lost:
            for item in weight.passes.values():
                for updater in weight.updaters if item.finite and not item.users else ():
                    self.listens.setdefault(item.site, LISTENS)
                    losses = self.lost.setdefault(updater, {})
                    if item.site not in losses or losses[item.site].backward is not item:
                        meant_for, old = self._meant_for(item), updater in weight.used_by
                        losses[item.site] = _Loss(item, event.site, [], meant_for, old)
                    losses[item.site].weights.append(weight)

    def _meant_for(self, item: Backward) -> Updater | None:
        since = (u for u in list(self.ledger.updaters.values()) if u.last_step > item.clock)
        return next((updater for updater in since if updater not in item.updaters), None)

    def _check_same_tail(self, event: Clear) -> None:
        """To drop an epoch's last batches is usual, and harms only if they are always the same."""
        latest = self.ledger.latest
        if not latest or latest.users or latest.read or not latest.finite or not event.site:
            return
        lost = [weight for weight in event.lost if latest in weight.passes.values()]
        steps = [updater.stepped_at for weight in lost[:1] for updater in weight.updaters]
        if not any(lost[0].fresh < self.most.get(site, 0) for site in steps):
            return
        batch = (slot.held for slot in self.scene.recording().outside)
        data = [t for t in batch if is_ordinary(t) and not t.requires_grad and t.numel() > 1]
        digest = hash(tuple(x for part in samples(data) for x in part.tolist()))
        if data and self.strike((event.site, digest), TIMES):
            message = (
                f"this clears the last batches of an accumulation, from {latest.site}, before any "
                "step has used them. It is the same data each time, which is thus never trained on"
            )
            remedy = "step for an epoch's last batches too, or shuffle the data"
            self.tell(event.site, message, remedy)

    def step(self, event: OptimiserStep) -> None:
        losses = list(self.lost.pop(event.updater, {}).values())
        if self.lost:
            self.lost = {key: value for key, value in self.lost.items() if key.optimizer()}
        for item in event.passes:
            self.used.add(item.site)
        most = event.fed[0].fresh if event.fed else 0
        if most > 1:
            self.most[event.site] = max(most, self.most.get(event.site, 0))
        if not event.skipped and (losses or self.strikes) and len(self.waiting) < 100:
            most = max((weight.fresh for weight in event.fed), default=0)
            self.waiting.append((event, {item.site for item in event.passes}, most, losses))

    def finish(self, error: BaseException | None) -> None:
        self._judge_waiting()
        # A run of one or two epochs, with a step for each, ends before the third strike.
        for step, loss, used_sites in self.few.values():
            every = self.strikes[step.site, step.updater.made] == step.updater.steps
            if every and not error and self.listens[loss.backward.site] <= LISTENS - MANY:
                self._report(loss, step, used_sites)

    def _judge_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        for step, used_sites, count, losses in waiting:
            self._check_cut_short(step, used_sites, count, losses)
            wasted = [loss for loss in losses if self._is_wasted(loss, step, used_sites, count)]
            if self.strike((step.site, step.updater.made), TIMES, wasted) or any(
                self._is_always_wasted(step, loss) or self._recurs(step, loss)
                for loss in wasted[:1]
            ):
                self._report(wasted[0], step, used_sites)
            elif wasted and step.updater.steps < TIMES and wasted[0].backward.site in used_sites:
                self.few[step.site] = (step, wasted[0], used_sites)

    def _is_always_wasted(self, step: OptimiserStep, loss: _Loss) -> bool:
        """A critic that takes several steps a turn clears such a pass before only one of them."""
        item = loss.backward
        for_another = loss.meant_for and item.updaters == {step.updater} and not item.evaluating
        return self.strike((item.site, "always"), MANY, for_another and item.site not in self.used)

    def _recurs(self, step: OptimiserStep, loss: _Loss) -> bool:
        """It empties one step of every few. To skip a bad batch does so more seldom."""
        if step.fed or not loss.cleared_at:
            return False
        number, (last, gap) = loss.backward.number, self.emptied.get(loss.cleared_at, (0, 0))
        self.emptied[loss.cleared_at] = (number, number - last)
        return self.strike((loss.cleared_at, "recurs"), MANY, number - last == gap <= SHORT_GAP)

    def _check_cut_short(
        self, step: OptimiserStep, used_sites: set[CallSite], count: int, losses: list[_Loss]
    ) -> None:
        """To drop an epoch's last few batches is usual. Then the next step still has its share."""
        cut = [
            loss for loss in losses if loss.backward.site in used_sites and not loss.backward.users
        ]
        if cut and count < (full := self.most.get(step.site, 0)):
            loss = cut[0]
            if (
                loss.cleared_at
                and loss.backward.read is not True
                and self.strike((loss.cleared_at, "short"), 2)
                and not abandons_a_batch(loss.cleared_at)
            ):
                message = (
                    f"this clears the gradient part-way through an accumulation: the step on "
                    f"{step.site} then has {count} of its {full} batches"
                )
                remedy = "call zero_grad() only right after step()"
                self.tell(loss.cleared_at, message, remedy, loss.weights)

    def _is_wasted(
        self, loss: _Loss, step: OptimiserStep, used_sites: set[CallSite], count: int
    ) -> bool:
        item = loss.backward
        if item.users:
            return False
        if not step.fed:
            return step.updater.standard
        if item.site in used_sites and count > len(used_sites) and not loss.on_old_gradient:
            return False  # the tail of an accumulation that otherwise works
        if item.read is not False:
            return False
        owners = self.models.owners()
        modules = (owners.get(id(weight.tensor())) for weight in loss.weights)
        hooked = any(module and torch_compat.module_backward_hooks(module) for module in modules)
        return not hooked

    def _report(self, loss: _Loss, step: OptimiserStep, used_sites: set[CallSite]) -> None:
        name, made = step.updater.name, loss.backward.site
        if made in self.reported or self.scene.explained.get(made, bool)():
            return
        self.reported.add(made)
        others = (u for u in loss.backward.updaters if set(u.weights).isdisjoint(loss.weights))
        if step.fed and (idle := [u for u in others if not (u.steps or u.hidden)]):
            self._report_idle(idle[0], made)
            return
        message = f"the gradient from {made} is cleared before {name} can use it"
        site = best(loss.cleared_at, made)
        if step.updater in self.late_for.get(made, ()):
            message = (
                f"this step comes before the backward pass on {made}, whose gradient is cleared "
                f"before {name} steps again: that loss trains nothing"
            )
            site, remedy = best(step.site, made), "call step() after the last backward()"
        elif loss.meant_for and step.fed and made not in used_sites:
            message = (
                f"this loss does not reach the {loss.meant_for.name} that steps after it, on "
                f"{loss.meant_for.stepped_at}, but only {self.models.listed(loss.weights)}. Their "
                "gradient is then cleared unused, so it trains nothing"
            )
            site, remedy = made, "compute it from that model's output, with no detach() between"
        elif not step.fed:
            message += f", so the step on {step.site} has no gradient at all"
            remedy = "keep the order zero_grad(), backward(), step()"
        elif made in used_sites and not loss.backward.weighted and is_outside_loop(step.site, made):
            message = (
                f"this step is outside the loop around {made}, in which the gradient is cleared "
                "each time: of all those batches, only the last one counts"
            )
            site, remedy = step.site, "step inside the loop, or clear outside it to accumulate"
        elif made in used_sites and loss.on_old_gradient:
            message += ": this comes too late, when a new batch has been added to the old gradient"
            remedy = "call zero_grad() right after step()"
        elif made in used_sites:
            message += ": of the batches between two steps, only the last one counts"
            remedy = "to accumulate, call zero_grad() only right after step()"
        else:
            message += ", and nothing reads it: that loss trains nothing"
            remedy = "clear once before all the backward passes of a step, or add the losses up"
        self.tell(site, message, remedy, loss.weights)

    def _report_idle(self, idle: Updater, made: CallSite) -> None:
        """The optimiser that clears this pass is right to, if it is meant for another."""
        message = (
            f"this loss is for the {idle.name} of {idle.site}, which has never stepped: its "
            "gradient is cleared each time, and trains nothing"
        )
        site = best(named_but_not_called(made, "step"), made)
        remedy = "call that optimiser's step(), with the brackets, after backward()"
        self.tell(site, message, remedy, idle.weights, kind="unapplied")
