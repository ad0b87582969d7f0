"""A forward pass as a list of calls that can be made again.

A module that the script calls is one call, however much it does. Between such calls and `backward`,
each torch function is one. Only the tensors that came from outside are kept: the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic.diagnosis.tracing.copies import exact_copy
from gradclinic.diagnosis.tracing.operations import DIVERGENCES
from gradclinic.watching.record.parts import parameters_of, parts_of
from gradclinic.watching.record.sites import Line
from gradclinic.watching.replay.nested import mapped, values_in
from gradclinic.watching.replay.side_results import Collector, SideResult

Autocast = tuple[tuple[str, torch.dtype], ...]
ADDITIONS = ("add", "radd", "iadd", "sub", "rsub", "isub")


@dataclass(eq=False)
class Slot:
    """A value of the pass: the result of `call`, or else `held`, which came from outside."""

    # Weak, because a cycle would keep a batch in memory until Python's next collection.
    source: Callable[[], Recorded | None] = lambda: None
    held: Any = None
    # It has a graph, which is not kept.
    computed: bool = False
    # Its call is a module's, which stored it somewhere and did not return it.
    side: SideResult | None = None
    # The ranks computed it in this pass, so it is no part of the batch.
    gathered: bool = False
    # For what is gathered, its entries that are this rank's own, when it is flattened.
    own: slice | None = None

    @property
    def call(self) -> Recorded | None:
        return self.source()


@dataclass(eq=False)
class Recorded:
    target: Callable[[], Any]
    arguments: Any
    inputs: list[Slot]
    line: Line | None
    recording_gradients: bool
    autocast: Autocast
    outputs: list[Slot] = field(default_factory=list)
    # A trainer may set this for the forward pass alone.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    is_module: bool = False
    # The script called a data-parallel wrapper, for which its model now stands in.
    through_wrapper: bool = False
    writes: bool = False
    gives_target: bool = False
    # Its result shares the memory of its first input.
    gives_view: bool = False
    # The line led to it through a library, which the replay no longer shows.
    indirect: bool = False
    # The line that had switched recording off.
    switch: Line | None = None
    # The file and name of the distribution's method that made it, which `diagnose` goes by.
    method: tuple[str, str] | None = None
    # It took a tensor with a graph, and gave none.
    cuts: bool = False
    # The id of the new leaf that it made, which requires grad.
    new_leaf: int = 0
    # It gave one number with a graph, which could be a loss.
    scalar: bool = False
    # It gave a NumPy array of floats.
    gives_array: bool = False
    # For a module: the generators before and after, its buffers before, and its weights' version.
    random: tuple[Any, Any] = (None, None)
    buffers: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    version: int = 0
    # In the first passes, the weights that were frozen, and its plain attributes before.
    frozen: list[Callable[[], Tensor | None]] = field(default_factory=list)
    attributes: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    # For a module: the numbers of the autograd nodes that it made.
    nodes: range = range(0)
    # How many backward passes have come and gone since it was made.
    carried: int = 0

    @property
    def name(self) -> str:
        """Of its function, so "add" for `add`, `add_` and `__add__`."""
        return str(getattr(self.target(), "__name__", "")).strip("_")


def is_loss_function(name: str) -> bool:
    return name.endswith("_loss") or name in DIVERGENCES - {"cosine_similarity"}


def generator_states() -> list[Tensor]:
    gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpu]


def set_generator_states(states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1 and torch.cuda.is_available():
        torch.cuda.set_rng_state(states[1])


def autocast_state() -> Autocast:
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return ()
    on = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in on)


@dataclass
class Recording:
    """The calls up to a backward pass. `loss` is None if the loss's own calls were not seen."""

    calls: list[Recorded]
    loss: Slot | None
    # Python's and NumPy's generators, before the first call.
    other_generators: Any

    def __post_init__(self) -> None:
        # With those that do not lead to the loss.
        self.every = self.calls
        self.lost_a_side_result = False
        # Once it has been replayed: the line that calls each module or part, by its id.
        self.callers: dict[int, Line | None] = {}
        needed = {self.loss}
        # The second round finds a write that comes after the last use of what it overwrites.
        for _ in range(1 + any(call.writes for call in self.calls)):
            kept = []
            for call in reversed(self.calls):
                written = _shared_with(call.inputs[0]) if call.writes and call.inputs else ()
                if not self.loss or not needed.isdisjoint((*call.outputs, *written)):
                    needed.update(call.inputs)
                    kept.append(call)
        made: set[Slot] = set()
        self.calls = []
        for call in reversed(kept):
            if all(slot.held is not None or slot in made for slot in call.inputs):
                self.calls.append(call)
                made.update(call.outputs)

    @property
    def modules(self) -> list[nn.Module]:
        found = (call.target() for call in self.calls if call.is_module)
        return list({id(module): module for module in found if module is not None}.values())

    @property
    def parts(self) -> list[nn.Module]:
        """Its modules, and all that lie inside them."""
        return [part for module in self.modules for part in parts_of(module)]

    @property
    def outside(self) -> list[Slot]:
        slots = (slot for call in self.calls for slot in call.inputs if slot.held is not None)
        return list(dict.fromkeys(slots))

    @property
    def whole(self) -> bool:
        """Whether every route from a weight to the loss is in it."""
        gaps = self.lost_a_side_result or any(slot.computed for slot in self.outside)
        return self.loss is not None and not gaps

    def behind(self, slot: Slot) -> list[Recorded]:
        """The calls that lead to this value, in order."""
        return Recording(self.calls, slot, None).calls

    def line_of(self, slot: Slot) -> Line | None:
        return next((call.line for call in self.calls if slot in call.inputs), None)

    def reaches_a_module(self, slot: Slot) -> bool:
        """Whether it goes into a module that has weights."""
        after = {slot}
        for call in self.calls:
            if not after.isdisjoint(call.inputs):
                module = call.target() if call.is_module else None
                if module is not None and next(parameters_of(module), None) is not None:
                    return True
                after.update(call.outputs)
        return False

    def is_indirect(self, line: Line) -> bool:
        """Whether a cut on this line may be a library's, and not written on the line itself."""
        calls = [call for call in self.calls if call.line == line]
        return any(call.indirect for call in [call for call in calls if call.cuts] or calls)

    def is_only_added(self, line: Line) -> bool:
        """Whether a Python number taken on this line is a term of the loss, and weighs nothing."""
        cuts = (call for call in self.calls if call.line == line and call.cuts)
        after = {slot for call in cuts for slot in call.outputs}
        for call in self.calls:
            if not after.isdisjoint(call.inputs):
                many = not call.scalar and any(slot.computed for slot in call.outputs)
                if call.name in ADDITIONS and many:
                    return False  # it shifts many entries, as in a stable softmax
                live = any(slot.computed and slot not in after for slot in call.inputs)
                if live and call.name not in ADDITIONS:
                    return False
                after.update(call.outputs)
        return self.loss in after

    def run(self) -> Any:
        """Make the calls again, each from a frame that bears the user's line."""
        values: dict[Slot, Any] = {}

        def value(item: Any) -> Any:
            if not isinstance(item, Slot):
                return item
            if item not in values:
                own = item.held.requires_grad
                values[item] = item.held if own else exact_copy(item.held)
                if item.computed:
                    values[item] = values[item].requires_grad_().clone()
            return values[item]

        for call in self.calls:
            args, kwargs = mapped(call.arguments, value)
            sides = {slot: slot.side for slot in call.outputs if slot.side}
            collector = Collector(list(sides.values()))
            with ExitStack() as conditions:
                if call.default_dtype != (default := torch.get_default_dtype()):
                    conditions.callback(torch.set_default_dtype, default)
                    torch.set_default_dtype(call.default_dtype)
                for kind, dtype in call.autocast:
                    conditions.enter_context(torch.autocast(kind, dtype))
                if not call.recording_gradients:
                    switch = _relay(*call.switch or (__file__, 1))
                    switch(conditions.enter_context, (torch.no_grad(),), {})
                for weight in (w for held in call.frozen if (w := held()) is not None):
                    if weight.requires_grad:  # it was frozen for this call alone
                        conditions.callback(weight.requires_grad_)
                        weight.requires_grad_(False)
                if call.random[0]:
                    set_generator_states(call.random[0])
                with collector if sides else nullcontext():
                    result = _make(call, args, kwargs)
                if call.random[1]:
                    set_generator_states(call.random[1])
            result = args[0] if call.gives_target else result
            results = [result] if isinstance(result, float) else values_in(result)
            values.update(zip(call.outputs, results, strict=False))
            for slot, side in sides.items():
                if (found := collector.find(side)) is None:
                    self.lost_a_side_result |= side.computed
                    found = exact_copy(side.numbers).requires_grad_(side.computed).clone()
                values[slot] = found
        if self.loss:
            return values[self.loss]
        used = {slot for call in self.calls for slot in call.inputs}
        last = (values.get(s) for call in self.calls for s in call.outputs if s not in used)
        return [item for item in last if isinstance(item, Tensor) and item.is_floating_point()]


def _shared_with(slot: Slot) -> list[Slot]:
    """The values of which it is a view. A tensor from outside is held with the write in it."""
    bases = []
    while (call := slot.call) and call.gives_view:
        bases.append(slot := call.inputs[0])
    return bases if slot.held is None else []


_RELAY = compile("lambda function, args, kwargs: function(*args, **kwargs)", "", "eval").co_consts[
    0
]


def _make(call: Recorded, args: Any, kwargs: Any) -> Any:
    target = call.target()
    if call.method:
        target, args, kwargs = _relay(call.method[0], 1, call.method[1]), (target, args, kwargs), {}
    return _relay(*call.line or (__file__, 1))(target, args, kwargs)


def _relay(filename: str, lineno: int, name: str = "<lambda>") -> Callable[..., Any]:
    code = _RELAY.replace(co_filename=filename, co_firstlineno=lineno, co_name=name)
    return FunctionType(code, {})
