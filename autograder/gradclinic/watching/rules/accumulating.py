"""Finds a value that no loss uses, and that is built from the weights of step after step.

An average of the weights that is kept without `no_grad` is one. No backward pass leads to it, so
the script's variables are searched for it, ever more seldom.
"""

from bisect import bisect
from collections import deque

from torch import nn

from gradclinic import torch_compat
from gradclinic.watching.record import graph
from gradclinic.watching.record.events import Backward
from gradclinic.watching.record.holders import Holder, computed_tensors, locate
from gradclinic.watching.record.sites import NOWHERE, CallSite, best
from gradclinic.watching.rules.rule import Rule, Scene

STEPS = 16
GRAPHS = 12
FIRST_SEARCH = STEPS + 2
MAX_NODES = 20_000


class Accumulating(Rule):
    kind = "growing"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # For the latest steps, the number of the first loss's node. Later nodes have higher ones.
        self.losses: deque[int] = deque(maxlen=STEPS + 1)
        self.step_seen, self.due = -1, FIRST_SEARCH
        self.steps_before: dict[object, int] = {}

    def backward(self, event: Backward) -> None:
        if event.step == self.step_seen or not event.node or not self.ledger.updaters:
            return
        self.step_seen = event.step
        self.losses.append(event.node)
        if self.due - 2 * STEPS <= event.step <= self.due - STEPS:
            self.steps_before = {key: u.steps for key, u in list(self.ledger.updaters.items())}
        if event.step >= self.due:
            self.due = 2 * event.step
            if not any(isinstance(key, tuple) and key[0] == self.kind for key in self.scene.told):
                self._search(event)

    def _search(self, event: Backward) -> None:
        found: dict[tuple[str, ...], tuple[Holder, list[set[int]]]] = {}
        seen: set[object] = set()
        bounds = list(self.losses)
        for tensor, place in computed_tensors(self.models.roots()):
            if torch_compat.node_number(tensor.grad_fn) == event.node:
                continue  # the loss itself
            nodes, leaves = graph.unseen_behind(tensor, seen, MAX_NODES)
            if place.bounded or not all(map(self._keeps_moving, leaves)):
                continue
            weights = [self.ledger.weights.get(id(leaf)) for leaf in leaves]
            if weights and not any(weight and weight.updaters for weight in weights):
                continue  # a number that is updated by hand keeps none of the model's graph
            ages = {bisect(bounds, torch_compat.node_number(node)) for node in nodes}
            found.setdefault(place.names, (place, []))[1].extend([ages] * bool(ages))
        for holder, graphs in found.values():
            steps = set().union(*graphs)
            # One graph that gains a part in every step, or many that are kept from several.
            grows = len(steps - {0}) >= STEPS or (
                len(graphs) >= GRAPHS and len(steps) > 1 and min(steps) < STEPS - 2
            )
            chained = any(len(ages - {0}) >= STEPS for ages in graphs)
            if grows and ((locate(holder, event.site).builds_up and not holder.bounded) or chained):
                message = (
                    f"`{holder.path}` keeps graphs from {len(steps)} earlier steps in memory, "
                    "and no backward pass uses them"
                )
                remedy = "compute it under torch.no_grad(), or .detach() what goes into it"
                self.tell(best(holder.site, self._stored_at(holder), event.site), message, remedy)
                return

    def _stored_at(self, holder: Holder) -> CallSite:
        """Where it was last registered, if it is a module's buffer."""
        owner = holder.objects[-1] if holder.objects else None
        stored = self.models.of(owner).graphs_stored if isinstance(owner, nn.Module) else {}
        return stored.get(holder.names[-1], NOWHERE)

    def _keeps_moving(self, leaf: object) -> bool:
        """A policy that steps once an episode still has a use for the graphs of that episode."""
        weight = self.ledger.weights.get(id(leaf))
        return all(
            updater.steps - self.steps_before.get(id(updater.optimizer()), 0) >= STEPS // 4
            for updater in (weight.updaters if weight else ())
        )
