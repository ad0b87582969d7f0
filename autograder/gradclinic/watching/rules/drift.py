"""Finds ranks whose weights drift apart."""

import logging
from dataclasses import dataclass
from weakref import WeakSet

from torch import Tensor

from gradclinic import torch_compat
from gradclinic.watching.record import measure
from gradclinic.watching.record.events import OptimiserStep, Weight
from gradclinic.watching.record.rank_digests import RankDigests, RankStep, exchange, places_of
from gradclinic.watching.record.sites import CallSite, best
from gradclinic.watching.rules import drift_causes as causes
from gradclinic.watching.rules.rule import Rule, Scene

log = logging.getLogger(__name__)

LOCAL_STEPS = 50


@dataclass
class _LocalSteps:
    """Steps that are not averaged are local SGD, if the script then averages the weights itself."""

    site: CallSite
    message: str
    remedy: str
    weights: list[Weight]
    # Of the first of them, as the latest step left it.
    values: Tensor
    steps: int = 0

    def sample(self) -> Tensor:
        tensor = self.weights[0].tensor()
        return self.values if tensor is None else measure.samples([tensor])[0]


class Drift(Rule):
    kind = "drift"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.done = False
        self.local: _LocalSteps | None = None
        self.equal: WeakSet[Weight] = WeakSet()
        self.digests = RankDigests()

    def step(self, event: OptimiserStep) -> None:
        if (local := self.local) and not measure.same_numbers(local.sample(), local.values):
            self.local = None
            self.note(local.site, f"{local.message}. The script sets them between steps")
        elif local and local.steps >= LOCAL_STEPS:
            self.finish(None)

    def finish(self, error: BaseException | None) -> None:
        local, self.local = self.local, None
        if local:
            self.tell(local.site, local.message, local.remedy, local.weights)

    def after_step(self, event: OptimiserStep) -> None:
        if self.local:
            self.local.values, self.local.steps = self.local.sample(), self.local.steps + 1
        if self.scene.rank() is None or not (own := self.digests.of(event, self.done)):
            return
        try:
            others = exchange(event, own)
        except Exception as error:
            log.debug("the store cannot be used", exc_info=True)
            self.scene.note(
                f"not checked: drift between ranks ({type(error).__name__} from the store)"
            )
            self.done = True
            return
        for other in others:
            if not self.done:
                self._compare(event, own, other)

    def _compare(self, event: OptimiserStep, own: RankStep, other: RankStep) -> None:
        parted, apart, same_gradient = [], [], True
        for weight, place in places_of(event.updater).items():
            if weight.per_rank or place not in own.weights or place not in other.weights:
                continue
            before, gradient, after = map(str.__eq__, own.weights[place], other.weights[place])
            # They may have parted at a step that was not compared.
            thawed = weight.place is not None and weight.first and weight.first.step
            bound = weight.wrapped or thawed or weight in self.equal
            if after:
                self.equal.add(weight)
            elif before or (bound and not gradient and not self.models.uneven):
                parted.append(weight)
                same_gradient &= gradient
            # A few numbers may have equal gradients by chance, unless DDP averages them.
            elif gradient and (weight.wrapped or weight.tensor().numel() > 8):
                apart.append(weight)
        if not (parted or apart):
            return
        ranks = "ranks {} and {}".format(*sorted((own.rank, other.rank)))
        names = self.models.listed(parted or apart)
        if not parted:
            message = f"{ranks} apply the same gradient to {names}, but those weights differ"
            # Rates that differed for a while may be equal again by now.
            if own.rates != other.rates or (event.updater.schedule and apart[0] in self.equal):
                found = causes.unequal_settings(event, own, other)
            else:
                found = causes.unequal_start(self.scene, event, own, other, apart)
            self._report(event, message, found, apart)
            return
        message = f"{ranks} had equal copies of {names}, and these differ after this step"
        if same_gradient:
            found = causes.unequal_settings(event, own, other)
            self._report(event, f"{message}, with equal gradients", found, parted)
        else:
            self._judge_gradients(event, message, parted)

    def _judge_gradients(self, event: OptimiserStep, message: str, parted: list[Weight]) -> None:
        """Equal weights were given unequal gradients."""
        wrapper = causes.wrapper_of(self.scene, parted)
        if wrapper is not None and torch_compat.has_communication_hook(wrapper):
            self.note(event.site, f"{message}. Nothing averages their gradients exactly")
        elif wrapper is not None:
            found = causes.not_averaged(self.scene, event, wrapper, parted)
            self._report(event, message, found, parted)
        elif outside := causes.outside_any_wrapper(self.scene, event, parted):
            self._report(event, message, outside, parted)
        else:
            self.note(event.site, f"{message}. Nothing averages their gradients")

    def _report(
        self, event: OptimiserStep, message: str, found: causes.DriftCause, weights: list[Weight]
    ) -> None:
        self.done = True
        site, message = found.site or event.site, f"{message}: {found.cause}"
        if found.may_be_local:
            values = measure.samples([weights[0].tensor()])[0]
            self.local = _LocalSteps(site, message, found.remedy, weights, values)
        else:
            self.tell(best(site, event.site), message, found.remedy, weights)
