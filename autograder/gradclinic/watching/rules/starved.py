"""Finds an optimiser that steps, but whose weights get no gradient."""

from torch import nn

from gradclinic.watching.record.events import Backward, OptimiserStep, Updater, Weight
from gradclinic.watching.record.guards import waits_for_a_count
from gradclinic.watching.record.parts import parameters_of, parts_of
from gradclinic.watching.record.sites import NOWHERE, CallSite, best, variables
from gradclinic.watching.record.slips import (
    call_in_loop,
    called_in_place_of,
    flag_set_before,
    named_but_not_called,
)
from gradclinic.watching.record.statements import switched_off_at
from gradclinic.watching.replay import gathers
from gradclinic.watching.rules.cut_line import cut_behind, is_run, run_blind_at
from gradclinic.watching.rules.rule import Rule, Scene

TIMES = 5
TIMES_WITHOUT_BACKWARD = 20
_CUT = (
    "Their model is run with gradients on, but the graph ends here",
    "pass its result on with torch operations alone",
)
_BLIND = (
    "Their layer is run in this block, with recording switched off",
    "call that layer outside the block",
)
_GATHERED = (
    "Their result is gathered here, and what a collective gives has no graph",
    gathers.REMEDY,
)
_RECONNECT = "compute the loss from the model's output with torch operations alone"
# A finding's line, message, remedy and weights.
_Reason = tuple[CallSite, str, str, list[Weight]]


def _shapes(weights: list[Weight]) -> set[object]:
    return {getattr(weight.tensor(), "shape", None) for weight in weights}


def _drops_out(parent: nn.Module, name: str) -> bool:
    """Then two calls with one input differ, and a script may want both."""
    return any(isinstance(part, nn.Dropout) for part in parts_of(parent.get_submodule(name)))


class Starved(Rule):
    kind = "starved"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # The weights of each optimiser that have had no gradient so far, as names.
        self.idle: dict[Updater, tuple[list[Weight], str]] = {}
        # Those that belong to no module, so that the script handed them over one by one.
        self.loose: set[Weight] = set()
        # The line, cause and remedy for idle weights, and why an optimiser seemed to step in vain.
        self.cut_off: dict[Weight, tuple[CallSite, str, str]] = {}
        self.reasons: dict[Updater, _Reason] = {}

    def step(self, event: OptimiserStep) -> None:
        updater, latest = event.updater, self.ledger.latest
        if not updater.standard or updater.hidden:
            return
        hungry = not any(weight.fresh or not weight.passes for weight in event.fed)
        if not event.fed and latest and updater in latest.updaters:
            self.strikes[updater, "cleared"] += 1
        count = updater.steps + 1
        due = count == TIMES or (count > TIMES and updater.steps % 64 == 0)
        if (hungry or due) and any(weight.blamed for weight in updater.weights):
            return
        if hungry and latest and latest.is_placeholder and any(w.trained for w in updater.weights):
            return
        if latest is None or latest.number < updater.born:
            if self.strike((updater, "no backward"), TIMES_WITHOUT_BACKWARD, hungry):
                self._no_backward(updater)
        elif self.strike(updater, TIMES, hungry and not self._serves_another(updater)):
            self.tell(*self._explain(updater, latest))
        elif hungry and updater.steps in (1, 2) and not latest.users:
            self._suspect(updater, latest)
        if due:
            self._remember_idle(updater)

    @staticmethod
    def _is_trainable(weight: Weight) -> bool:
        return bool(getattr(weight.tensor(), "requires_grad", False))

    def _serves_another(self, updater: Updater) -> bool:
        """The loss trains what another optimiser holds, so this one's turn may be still to come."""
        latest = self.ledger.latest
        return bool(latest and any(weight.updaters for weight in latest.reached))

    def _remember_idle(self, updater: Updater) -> None:
        weights = [w for w in updater.weights if not w.trained and not w.filled]
        self.idle = {key: value for key, value in self.idle.items() if key.site != updater.site}
        if weights := list(filter(self._is_trainable, weights)):
            self.idle[updater] = (weights, self.models.listed(weights))
            named, owners = {id(value) for _, value in variables()}, self.models.owners()
            self.loose = {w for w in self.loose if w.tensor() is not None}
            self.loose.update(w for w in weights if id(w.tensor()) in named - owners.keys())
            self._remember_cuts(weights)
        self.reasons = {u: reason for u, reason in self.reasons.items() if u in self.idle}

    def _remember_cuts(self, idle: list[Weight]) -> None:
        self.cut_off = {w: site for w, site in self.cut_off.items() if w.tensor() is not None}
        by_id, latest = {id(weight.tensor()): weight for weight in idle}, self.ledger.latest
        self.cut_off |= {w: (w.gathered, *_GATHERED) for w in idle if w.gathered}
        run = (call.target() for call in self.scene.recording().every if call.is_module)
        roots, cuts = self.models.roots(), self.scene.recorder.log.cut_lines
        for part in dict.fromkeys([*roots, *(m for m in run if m is not None)]):
            weights = [by_id[id(p)] for p in parameters_of(part) if id(p) in by_id]
            if not weights or len(weights) < len(list(parameters_of(part))) or not part.training:
                continue
            if latest and is_run(self.scene, weights):
                site = cut_behind(self.scene, weights, latest)
                # A spare part of a model may be run for a plot, and its result be detached.
                if site and (part in roots or site.lines[0] not in cuts):
                    self.cut_off |= dict.fromkeys(weights, (site, *_CUT))
            elif self._is_meant_to_learn(part, weights):
                site = switched_off_at(self.models.of(part).blind_at)
                self.cut_off |= dict.fromkeys(weights * bool(site), (site, *_BLIND))
        for parent in (part for whole in self.models.wholes() for part in parts_of(whole)):
            self._remember_twins(parent, by_id)

    def _is_meant_to_learn(self, part: nn.Module, weights: list[Weight]) -> bool:
        """Its optimiser has nothing else to train, or it is new and is thawed by name."""
        alone = not any(other.trained for u in weights[0].updaters for other in u.weights)
        return alone or (
            not self.models.of(part).loaded and self.ledger.freezes.are_picked(weights)
        )

    def _remember_twins(self, parent: nn.Module, idle: dict[int, Weight]) -> None:
        """A spare layer is usual, but not beside one just like it that is called twice."""
        shapes = {
            name: [p.shape for p in parameters_of(part) if not nn.parameter.is_lazy(p)]
            for name, part in parent.named_children()
        }
        for name, part in parent.named_children():
            if shapes[name] and all(id(p) in idle for p in parameters_of(part)):
                twins = {
                    other
                    for other in shapes
                    if other != name
                    and shapes[other] == shapes[name]
                    and not _drops_out(parent, other)
                }
                if site := called_in_place_of(parent, name, twins):
                    why = f"This calls a layer of the same shape again, and never {name}"
                    weights = [idle[id(p)] for p in parameters_of(part)]
                    self.cut_off |= dict.fromkeys(
                        weights, (site, why, f"call {name}, or remove it")
                    )

    def _no_backward(self, updater: Updater) -> None:
        message = f"{updater.name} has stepped again and again with no backward pass"
        step = updater.stepped_at
        site = best(named_but_not_called(step, "backward"), call_in_loop(step, "grad"), step)
        remedy = "call loss.backward() first, with the brackets: nothing else fills .grad"
        self.tell(site, message, remedy, updater.weights)

    def _suspect(self, updater: Updater, latest: Backward) -> None:
        """The pass before its step reaches only a critic. It is told if that too ignores it."""
        if any(weight.reached or weight.trained for weight in updater.weights):
            return
        self.reasons[updater] = reason = self._explain(updater, latest)

        def tell() -> bool:
            holds = not any(weight.reached for weight in updater.weights)
            if holds and not any(weight.blamed for weight in updater.weights):
                self.tell(*reason)
            return holds

        self.scene.explained[latest.site] = tell

    def _explain(self, updater: Updater, latest: Backward) -> _Reason:
        weights, held = updater.weights, self.models.listed(updater.weights)
        others = [w for w in latest.reached if isinstance(w.tensor(), nn.Parameter)]
        # A tensor outside any module, whose name has been given to another of its shape.
        others = others or [
            w for w in latest.reached if w.reached > 1 and _shapes([w]) <= _shapes(weights)
        ]
        twin = _shapes(others) == _shapes(weights) and not any(w.updaters for w in others)
        critic = all(weight.trained for weight in others) and run_blind_at(self.scene, weights)
        cut = best(
            *(weight.gathered for weight in weights), cut_behind(self.scene, weights, latest)
        )
        if not any(map(self._is_trainable, weights)) and not twin:
            site = best(self.ledger.freezes.frozen_at(weights), updater.site)
            message = f"requires_grad is False for all that {updater.name} holds: {held}"
            remedy = "switch requires_grad back on, or give it the weights that are to be trained"
        elif others and (twin or not (is_run(self.scene, weights) or (cut and critic))):
            site = updater.site
            message = (
                f"this {updater.name} holds tensors that get no gradient, and not "
                f"{self.models.listed(others)}, which do: its steps do not train the model"
            )
            remedy = (
                "make the optimiser from the model that is trained, after any layer is replaced"
            )
            owner = self.models.owners().get(id(others[0].tensor()))
            copied = self.models.of(owner).copied if owner is not None else NOWHERE
            if copied and others[0].first and others[0].first.step >= max(1, latest.step - 1):
                site = copied
                message = (
                    f"the loss trains the copy that this line makes in each step, and no gradient "
                    f"goes back from a copy to {held}, which the {updater.name} holds"
                )
                remedy = "use torch.func.functional_call, or hand the copy's gradients back"
        else:
            site = best(cut, flag_set_before(latest.site), latest.site)
            message = (
                f"the loss on {latest.site} is not connected to {held}, so the steps of "
                f"{updater.name} change nothing" + (". The graph ends here" if cut else "")
            )
            blind = cut and cut in map(switched_off_at, run_blind_at(self.scene, weights))
            remedy = "run the model with recording on for the loss" if blind else _RECONNECT
            if any(weight.reached == 1 for weight in latest.reached):
                remedy += ": a new tensor with requires_grad=True only silences the error"
        return site, message, remedy, [*weights, *(w for w in others if not w.updaters)]

    def finish(self, error: BaseException | None) -> None:
        latest = self.ledger.latest
        for updater, (weights, names) in self.idle.items():
            count, weights = len(weights), [weight for weight in weights if not weight.trained]
            if not weights or any(weight.blamed for weight in weights):
                continue
            if len(weights) < count and weights[0].tensor() is not None:
                names = self.models.listed(weights)
            message = (
                f"{updater.name} holds {names}, which got no gradient in {updater.steps} steps"
            )
            never = not error and not any(weight.trained for weight in updater.weights)
            if never and not self.ledger.passes:
                self._no_backward(updater)
            elif never and self.strikes[updater, "cleared"] >= updater.steps:
                message = (
                    f"the gradient of {names} is cleared before each step of {updater.name}, on "
                    f"{updater.stepped_at}, which so has nothing to apply"
                )
                remedy = "give it a backward pass between zero_grad() and step()"
                site = best(weights[0].lost_at, updater.stepped_at)
                self.tell(site, message, remedy, weights, kind="discarded")
            elif never and updater in self.reasons:
                self.tell(*self.reasons[updater])
            elif not error and (cut := next(filter(None, map(self.cut_off.get, weights)), None)):
                self.tell(cut[0], f"{message}. {cut[1]}", cut[2], weights)
            elif never and not (latest and waits_for_a_count(latest.site)):
                remedy = "check that its model is part of a loss, and that the graph is not cut"
                self.tell(updater.site, message, remedy, weights)
            elif not error and updater.made and (loose := self.loose.intersection(weights)):
                remedy = "compute the loss from it in every step, with torch operations alone"
                self.tell(updater.site, message, remedy, loose)
            else:
                self.note(updater.site, f"{message}. That is harmless if they are not needed")
