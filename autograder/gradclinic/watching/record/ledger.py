"""Follows each gradient from event to event, and tells the listeners what happened to it.

Gradients are compared with how they were last seen, so that a script may clear or edit them in any
way it likes.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic import torch_compat
from gradclinic.watching.record import graph, measure
from gradclinic.watching.record.events import (
    NO_LIMIT,
    Backward,
    Clear,
    Clip,
    Unscale,
    Updater,
    Weight,
    reference,
)
from gradclinic.watching.record.freezes import Freezes
from gradclinic.watching.record.models import Models
from gradclinic.watching.record.sites import NOWHERE, CallSite

# After the first passes, the graph is walked about once for each so many of its nodes.
EARLY_PASSES = 8
NODES_A_PASS = 30


class GradientLedger:
    def __init__(self, announce: Callable[[str, Any], None]) -> None:
        self.announce = announce
        self.models = Models()
        self.freezes = Freezes()
        self.weights: dict[int, Weight] = {}
        self.updaters: dict[int, Updater] = {}
        # How many steps and backward passes are complete.
        self.step = self.passes = 0
        self.clock = itertools.count(1)
        self.latest: Backward | None = None
        # The clock when the script last asked a GradScaler for its scale.
        self.scale_read = 0
        # Where the script was last heard to update a weight by hand.
        self.updated_at = NOWHERE
        self.scaler_seen = False
        # Where a GradScaler was made since the latest pass.
        self.scaler_made = NOWHERE
        # The graph of the pass that is being announced, if it was walked.
        self.walk: graph.Walk | None = None
        self.walk_due: dict[CallSite, tuple[int, int]] = {}
        # By site: how many nodes were made for its latest walked pass, and its linear weights.
        self.linear: dict[CallSite, tuple[int, dict[Weight, int]]] = {}

    def weight(self, tensor: Tensor) -> Weight:
        weight = self.weights.get(id(tensor))
        if weight is None or weight.tensor() is not tensor:
            weight = self.weights[id(tensor)] = Weight(reference(tensor))
        return weight

    def updater(self, optimizer: Any, made: CallSite = NOWHERE) -> Updater:
        updater = self.updaters.get(id(optimizer))
        if updater is None or updater.optimizer() is not optimizer:
            self._forget_dead_updaters()
            kind = type(optimizer)
            updater = Updater(weakref.ref(optimizer), kind.__name__, made, self.passes)
            updater.made_at = next(self.clock)
            updater.standard = kind.__module__.startswith("torch.optim")
            self.updaters[id(optimizer)] = updater
        tensors = [p for group in optimizer.param_groups for p in group["params"]]
        known = [weight.tensor() for weight in updater.weights]
        if len(tensors) != len(known) or not all(map(operator.is_, tensors, known)):
            held = list(map(self.weight, tensors))
            updater.entries = sum(p.numel() for p in tensors if not nn.parameter.is_lazy(p))
            for weight in updater.weights:
                weight.updaters = [other for other in weight.updaters if other is not updater]
            for weight in held:
                weight.updaters.append(updater)
            updater.weights = held
        return updater

    def _forget_dead_updaters(self) -> None:
        for key, updater in list(self.updaters.items()):
            if updater.optimizer() is None:
                del self.updaters[key]
                for weight in updater.weights:
                    weight.updaters = [other for other in weight.updaters if other is not updater]

    def _changed(self, weights: Iterable[Weight]) -> dict[Weight, Tensor | None]:
        """Those whose gradient is not as last seen, with the gradient, which now counts as seen."""
        changed: dict[Weight, Tensor | None] = {}
        version_of = torch_compat.version
        swapping = torch.__future__.get_swap_module_params_on_conversion()
        for weight in weights:
            tensor = weight.tensor()
            gradient = None if tensor is None or not tensor.is_leaf else tensor.grad
            if gradient is None:
                if weight.filled:
                    changed[weight] = None
                continue
            version = version_of(gradient)
            if gradient is not weight.gradient() or version != weight.version:
                plain = type(gradient) is Tensor and not swapping  # as it nearly always is
                weight.gradient = weakref.ref(gradient) if plain else reference(gradient)
                weight.version = version
                changed[weight] = gradient
        return changed

    def accept(self, weights: Iterable[Weight]) -> None:
        """Take what a known event did to these gradients as no edit of the script's."""
        for weight, gradient in self._changed(weights).items():
            if gradient is None:
                weight.forget_gradient()
            elif weight.size:
                weight.size_is_stale = True

    def accept_all(self) -> None:
        """After a gap in the record, nothing is known about any gradient."""
        for weight in list(self.weights.values()):
            weight.forget_gradient()
            weight.version = -1

    def catch_up(
        self, weights: Sequence[Weight], site: CallSite = NOWHERE, closely: bool = True
    ) -> None:
        """Find out what has been done to these gradients since the last event.

        Only if it looks `closely` does it see a write through `.data`, which takes a measurement.
        """
        changed = self._changed(weights)
        unchanged = (
            [w for w in weights if w.size and w.passes and w not in changed] if closely else []
        )
        if not changed and not unchanged:
            return
        present = {w: g for w, g in changed.items() if g is not None}
        cleared = [w for w in changed if w not in present] if present else list(changed)
        present |= self._written_silently(unchanged) if unchanged else {}
        sizes = measure.sizes(list(present.values())) if present else []
        for weight, size in zip(present, sizes, strict=True):
            if size == 0:
                cleared.append(weight)
            elif weight in changed or not _same(size, weight.size):
                if weight.used_by and not weight.fresh:
                    weight.forget_gradient()
                weight.size, weight.filled, weight.edited = size, True, True
                weight.size_is_stale = False
        if any(weight.filled for weight in cleared):
            self.announce("clear", Clear(site, [weight for weight in cleared if weight.fresh]))
        for weight in cleared:
            if weight.fresh:
                weight.lost_at = site
            weight.forget_gradient()

    def _written_silently(self, weights: list[Weight]) -> dict[Weight, Tensor]:
        """A write through `.data` leaves no trace but the numbers. One weight speaks for many."""
        gradients = {w: g for w in weights if (g := w.gradient()) is not None}
        groups: dict[Any, list[Weight]] = {}
        for weight in gradients:
            groups.setdefault((*weight.updaters, *weight.passes.values()), []).append(weight)
        speakers = [min(group, key=lambda w: gradients[w].numel()) for group in groups.values()]
        sizes = measure.sizes([gradients[weight] for weight in speakers])
        return {
            weight: gradients[weight]
            for group, speaker, size in zip(groups.values(), speakers, sizes, strict=True)
            if size == 0 or not (speaker.size_is_stale or _same(size, speaker.size))
            for weight in group
        }

    def before_backward(
        self, roots: Sequence[Tensor], site: CallSite, creates_graph: bool
    ) -> Backward:
        event = Backward(
            self.passes, self.step, site, next(self.clock), creates_graph=creates_graph
        )
        event.new_scaler, self.scaler_made = self.scaler_made if self.passes else NOWHERE, NOWHERE
        for root in roots:
            if node := root.grad_fn:
                event.node = max(event.node, torch_compat.node_number(node))
        self.updated_at = (self.latest and self.latest.updated_at) or self.updated_at
        self.walk = None
        seen, due = self.walk_due.get(site, (0, 0))
        if seen < EARLY_PASSES or seen >= due:
            self.weights = {k: w for k, w in list(self.weights.items()) if w.tensor() is not None}
            self.walk = graph.walk([root.grad_fn for root in roots], self.step, self.passes)
            due = seen + 1 + self.walk.nodes // NODES_A_PASS
            for leaf in [*self.walk.leaves, *(root for root in roots if root.is_leaf)]:
                if measure.is_ordinary(leaf):
                    self.weight(leaf).order = self.walk.order.get(id(leaf), 0)
            self.linear[site] = (self._nodes_made_for(event), self._linear_weights(self.walk))
        self.walk_due[site] = (seen + 1, due)
        self.catch_up(list(self.weights.values()))
        self.announce("before_backward", event)
        self.walk = None
        return event

    def _nodes_made_for(self, event: Backward) -> int:
        return event.node - (self.latest.node if self.latest else 0)

    def _linear_weights(self, walk: graph.Walk) -> dict[Weight, int]:
        """The large weights that linear layers alone read, each with its crossing stride."""
        leaves = (t for t in walk.leaves if id(t) not in walk.not_linear and measure.is_ordinary(t))
        plain = (
            leaf
            for leaf in leaves
            if not (torch_compat.gradient_hooks(leaf) or torch_compat.accumulation_hooks(leaf))
        )
        return {self.weight(t): stride for t in plain if (stride := measure.crossing_stride(t))}

    def _strides(self, event: Backward) -> dict[Weight, int]:
        """Gradients may be estimated between measured steps, if the graph is as large as it was."""
        nodes, strides = self.linear.get(event.site, (0, {}))
        usual = nodes == self._nodes_made_for(event) and not event.scaled
        between = event.updaters and not any(updater.is_measured for updater in event.updaters)
        return strides if usual and between else {}

    def after_backward(self, event: Backward, roots: Sequence[Tensor]) -> None:
        seen = self._changed(list(self.weights.values()))
        changed = {weight: gradient for weight, gradient in seen.items() if gradient is not None}
        event.updaters = {updater for weight in changed for updater in weight.updaters}
        if len(roots) == 1 and roots[0].numel() == 1 and measure.is_ordinary(roots[0]):
            _read_loss(event, roots[0], self.scaler_seen)
        _join_accumulation(event, changed)
        strides = self._strides(event)
        sizes = measure.estimated_sizes(
            list(changed.values()), [strides.get(w, 0) for w in changed]
        )
        for weight, size in zip(changed, sizes, strict=True):
            if weight.filled and not weight.size:  # whatever was there added nothing
                weight.forget_gradient()
            old = weight.passes.get(event.site)
            if old and _is_another_loss(old, event, weight):
                weight.passes[None] = old
            weight.passes[event.site], weight.first = event, weight.first or event
            weight.size = weight.arrived = size
            weight.filled, weight.size_is_stale = True, weight in strides
            weight.clip, weight.unscaled, weight.edited = None, False, False
            weight.fresh += 1
            weight.reached += 1
            if not size / event.scale <= weight.peak:
                weight.peak = size / event.scale
        event.reached = list(changed)
        event.finite, event.some_zero = all(map(math.isfinite, sizes)), 0 in sizes
        self.passes, self.latest = self.passes + 1, event
        self.announce("backward", event)

    def unscaled(self, updater: Updater, site: CallSite, scale: Callable[[], float]) -> None:
        self.announce("unscale", Unscale(site, updater.weights, scale))
        self.accept(updater.weights)
        for weight in updater.weights:
            # Torch's unscaling leaves the version as it was, like a write through `.data`.
            weight.unscaled, weight.size_is_stale = True, bool(weight.size)

    def clipped(self, event: Clip) -> None:
        if self.latest and event.limit < NO_LIMIT:
            self.latest.clipped_last = True
        self.announce("clip", event)
        self.accept(event.weights)
        for weight in event.weights:
            weight.clip = event


def _join_accumulation(event: Backward, reached: Iterable[Weight]) -> None:
    """The pass takes the place of an unused one from its line. Whoever uses one uses both."""
    held = (weight for weight in reached if weight.updaters)
    first = next(held, None)
    old = first.passes.get(event.site) if first and first.fresh else None
    if not old or old.users or old.updaters != event.updaters:
        return
    if all(weight.passes.get(event.site) is old for weight in held):
        event.users = old.users


def _is_another_loss(old: Backward, new: Backward, weight: Weight) -> bool:
    """Of two passes from one line, as in a helper or a loop over optimisers."""
    return (
        old.users.keys().isdisjoint(weight.updaters) if old.users else old.updaters != new.updaters
    )


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-4) or not math.isfinite(first + second)


def _read_loss(event: Backward, loss: Tensor, scaler_seen: bool) -> None:
    scaling = graph.scaling_of(loss) if scaler_seen else None
    before, after, event.weighted = scaling or (loss, loss, graph.is_weighted(loss))
    if before.numel() == 1 and not before.is_complex():
        event.loss, event.scaled = before.item(), before is not after
        if event.scaled and event.loss and 0 < (ratio := after.item() / event.loss) < math.inf:
            event.scale = ratio
