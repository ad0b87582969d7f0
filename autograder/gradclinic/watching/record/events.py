"""The five events of a training loop, and the weights and optimisers that they concern."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradclinic.watching.record.measure import total
from gradclinic.watching.record.nan_trap import NanTrap
from gradclinic.watching.record.schedules import Schedule
from gradclinic.watching.record.sites import NOWHERE, CallSite

# After the first steps, a small model is measured at every step, and any other so seldom that it
# comes to about a tensor a step.
EARLY_STEPS = 10
SMALL_TENSORS, SMALL_ENTRIES = 12, 2**15
SHORTEST_PERIOD = 12
# With a limit like this, a clip only measures the norm.
NO_LIMIT = 1e6


def reference(tensor: Tensor) -> Callable[[], Tensor | None]:
    # Torch refuses to swap a tensor that has a weak reference.
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    return (lambda: tensor) if swapping or hasattr(tensor, "to_local") else weakref.ref(tensor)


@dataclass(eq=False)
class Weight:
    """A leaf tensor, and the life of the gradient that it holds now. It is not kept alive."""

    tensor: Callable[[], Any]
    updaters: list[Updater] = field(default_factory=list)
    # Its first backward pass, how many there have been, and the largest gradient of any.
    first: Backward | None = None
    reached: int = 0
    peak: float = 0.0
    # Higher for a weight that the latest walked graph used later.
    order: int = 0
    # Some optimiser has stepped it with a gradient.
    trained: bool = False
    # Where it was made, if that was while a module was running.
    made_in_forward: CallSite = NOWHERE
    # Where it took the place of a frozen parameter.
    replaced_frozen: CallSite = NOWHERE
    # Where it took the place of one that an optimiser holds, and that one.
    replaced_held: tuple[CallSite, Weight] | None = None
    # Where a DistributedDataParallel over all ranks undertook to average its gradient.
    wrapped: CallSite = NOWHERE
    # DDP was told to leave it alone.
    per_rank: bool = False
    # Its number among all that are wrapped, and so began equal on all ranks even if frozen.
    place: int | None = None
    # Where a state dict has been loaded into it since.
    loaded_at: CallSite = NOWHERE
    # Where it was first given another device or type after that.
    moved: CallSite = NOWHERE
    # Where, early in the run, something computed from it was gathered from all ranks.
    gathered: CallSite = NOWHERE
    # Where its gradient was last cleared unused.
    lost_at: CallSite = NOWHERE
    # A finding accounts for it, so that later rules leave it alone.
    blamed: bool = False
    # The gradient as last seen: which tensor, at which version, and its norm.
    gradient: Callable[[], Any] = lambda: None
    version: int = 0
    size: float = 0.0
    # Its norm as the latest pass left it.
    arrived: float = 0.0
    # Clipping, unscaling or a step has changed it since that was measured, or that is an estimate.
    size_is_stale: bool = False
    # It is neither None nor cleared to zero.
    filled: bool = False
    # The latest pass from each site that added to it, and how many have since it was last used.
    # Under None is one for other optimisers, whose site has been used again.
    passes: dict[CallSite | None, Backward] = field(default_factory=dict)
    fresh: int = 0
    used_by: set[Updater] = field(default_factory=set)
    # What has been done to it since the latest pass.
    clip: Clip | None = None
    unscaled: bool = False
    edited: bool = False

    def forget_gradient(self) -> None:
        self.passes.clear()
        self.used_by.clear()
        self.fresh, self.size = 0, 0.0
        self.clip, self.filled, self.unscaled, self.edited = None, False, False, False


@dataclass(eq=False)
class Updater:
    """An optimiser. `made` is unknown if it is older than the watch."""

    optimizer: Callable[[], Any]
    name: str
    made: CallSite = NOWHERE
    # How many backward passes came before it.
    born: int = 0
    # The ledger's clock when it was last given weights, and when it last stepped.
    made_at: int = 0
    last_step: int = 0
    steps: int = 0
    stepped_at: CallSite = NOWHERE
    weights: list[Weight] = field(default_factory=list)
    entries: int = 0
    # It is torch's own, whose behaviour is known.
    standard: bool = True
    # It steps where the record cannot follow: in another optimiser, thread or backward pass.
    hidden: bool = False
    schedule: Schedule | None = None
    # Where it was last given a state dict, and its highest rate just before that.
    loaded_at: CallSite = NOWHERE
    rate_before_loading: float = 0.0
    steps_before_loading: int = 0
    # Where a group was added after it had begun, and its weights, until a rule has seen that.
    added: tuple[CallSite, list[Weight]] | None = None
    # The latest lines that cleared it, each with the ledger's clock.
    cleared_at: dict[CallSite, int] = field(default_factory=dict)

    @property
    def site(self) -> CallSite:
        return self.made or self.stepped_at

    @property
    def is_small(self) -> bool:
        return len(self.weights) <= SMALL_TENSORS and self.entries <= SMALL_ENTRIES

    @property
    def is_measured(self) -> bool:
        """Whether its coming step is."""
        period = 1 if self.is_small else max(SHORTEST_PERIOD, len(self.weights))
        return self.steps < EARLY_STEPS or self.steps % period == 0


@dataclass(eq=False)
class Backward:
    number: int
    step: int
    site: CallSite
    clock: int = 0
    # The number of the loss's node.
    node: int = 0
    # Before any loss scaling. None unless it is one number.
    loss: float | None = None
    scale: float = 1.0
    scaled: bool = False
    # Where a GradScaler was made between the previous pass and this one.
    new_scaler: CallSite = NOWHERE
    # The loss's last operation multiplies or divides it.
    weighted: bool = False
    # Every module with weights that its forward pass called was in evaluation mode.
    evaluating: bool = False
    # It was asked to give its gradients a graph of their own.
    creates_graph: bool = False
    # An optimiser stepped while it ran, from a hook.
    stepped_inside: bool = False
    # Where DDP was told not to average it.
    unsynced: CallSite = NOWHERE
    # Where the script then summed something of its gradient's size over all ranks.
    reduced_at: CallSite = NOWHERE
    reached: list[Weight] = field(default_factory=list)
    # The optimisers that hold any of those.
    updaters: set[Updater] = field(default_factory=set)
    finite: bool = True
    # One of its gradients is all zeros.
    some_zero: bool = False
    # Whether the script then read any `.grad`. None if nobody listened.
    read: bool | None = None
    read_at: CallSite = NOWHERE
    # All of those reads came before a clip, which makes some of its own.
    clipped_last: bool = False
    # A loop that is to go through the generator from which that read took its weight.
    spent_at: CallSite = NOWHERE
    # Where it first wrote into a tensor after that.
    written_at: CallSite = NOWHERE
    # Where it then first wrote into a weight.
    updated_at: CallSite = NOWHERE
    # Set by a rule that wants to know that.
    listen: bool = False
    # The optimisers that stepped with its gradient, in order, each with the passes made by then.
    # The passes of one accumulation share this.
    users: dict[Updater, int] = field(default_factory=dict)

    @property
    def is_placeholder(self) -> bool:
        """A constant 0 stands in for the loss of a batch with nothing to learn from."""
        return self.loss == 0 and not self.updaters


@dataclass(eq=False)
class Clear:
    """`site` is unknown if the script did it by hand. `lost` had a gradient that nothing used."""

    site: CallSite
    lost: list[Weight]


@dataclass(eq=False)
class Unscale:
    site: CallSite
    weights: list[Weight]
    # Gives what it divides by. On a GPU that is a wait.
    scale: Callable[[], float]


@dataclass(eq=False)
class Clip:
    """Unless the `weights` are `known`, they are all that it may have been given."""

    site: CallSite
    weights: list[Weight]
    limit: float
    known: bool
    norm: Tensor | None = None

    @property
    def shrank(self) -> bool:
        if self.norm is None or hasattr(self.norm, "to_local"):
            return total([weight.size for weight in self.weights]) > self.limit
        return float(self.norm) > self.limit


@dataclass(eq=False)
class Change:
    """A sample of one weight's entries around a step, and of their gradient."""

    weight: Weight
    rate: float | None
    before: Tensor
    gradient: Tensor
    # As the backward pass left it, if the script may have changed it since.
    original: Tensor | None
    after: Tensor


@dataclass(eq=False)
class OptimiserStep:
    """An optimiser uses the gradients of `fed`, unless a GradScaler has `skipped` it."""

    updater: Updater
    site: CallSite
    fed: list[Weight]
    rates: list[float | None]
    skipped: bool = False
    by_scaler: bool = False
    # The norm of the gradient, before any clipping and with no loss scale.
    size: float = 0.0
    # On measured steps only, and complete once the step is over.
    changes: list[Change] = field(default_factory=list)
    # Has heard the step, if it is one of the first of an optimiser that the user wrote.
    trap: NanTrap | None = None
    # The passes whose gradient it uses, oldest first.
    passes: list[Backward] = field(default_factory=list)

    @property
    def highest_rate(self) -> float:
        return max(filter(None, self.rates), default=0.0)


class Listener:
    """Is told of each event, while the weights are still as the event found them."""

    def before_backward(self, event: Backward) -> None: ...

    def backward(self, event: Backward) -> None: ...

    def clear(self, event: Clear) -> None: ...

    def unscale(self, event: Unscale) -> None: ...

    def clip(self, event: Clip) -> None: ...

    def step(self, event: OptimiserStep) -> None: ...

    def after_step(self, event: OptimiserStep) -> None: ...

    def evaluated(self, result: Tensor) -> None:
        """A module in evaluation mode has given a result that has a graph."""

    def finish(self, error: BaseException | None) -> None: ...
