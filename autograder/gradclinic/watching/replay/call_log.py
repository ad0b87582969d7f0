"""The calls since the last backward pass, and which of them made each value."""

import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from gradclinic import torch_compat
from gradclinic.diagnosis.tracing.tensors import round_factor
from gradclinic.watching.record.measure import is_dense
from gradclinic.watching.record.parts import parts_of
from gradclinic.watching.record.patches import RAISED
from gradclinic.watching.record.sites import Line, line_here
from gradclinic.watching.replay.module_states import ModuleStates
from gradclinic.watching.replay.nested import mapped, values_in
from gradclinic.watching.replay.plain_generators import PlainGenerators
from gradclinic.watching.replay.recording import (
    Recorded,
    Recording,
    Slot,
    autocast_state,
    generator_states,
)
from gradclinic.watching.replay.side_results import SideResult

# Calls that no backward pass follows are dropped at this limit.
MAX_CALLS = 4000
EARLY_PASSES = 8
# A call is kept for so many passes after its first, if its result may be wanted again.
MAX_CARRIED = 2
MAX_BLIND, BLIND_ENTRIES = 8, 2**18


class CallLog:
    def __init__(self) -> None:
        self.modules, self.generators = ModuleStates(), PlainGenerators()
        # Where the latest pass first lost a graph, and all the lines at which it did.
        self.last_cut: Line | None = None
        self.cut_lines: set[Line | None] = set()
        # The latest call of each of a few modules with gradients off, as for a target.
        self.blind: dict[int, Recorded] = {}
        self.passes = 0
        # The most calls that a pass has had, and the first that had so many.
        self.most_calls = self.grew_at = 0
        self.reset()

    def note_blind(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.blind.pop(id(module), None)
        plain = not kwargs and all(type(item) is Tensor and not item.is_nested for item in args)
        if plain and len(self.blind) < MAX_BLIND and sum(t.numel() for t in args) <= BLIND_ENTRIES:
            slots = [Slot(held=item.detach()) for item in args]
            call = Recorded(
                weakref.ref(module), (tuple(slots), {}), slots, line_here(), True, autocast_state()
            )
            call.is_module, call.random = True, (generator_states(), None)
            self.blind[id(module)] = call

    def reset(self) -> None:
        self.calls: list[Recorded] = []
        self.slots: dict[int, tuple[Callable[[], Any], Slot]] = {}
        # The latest Python numbers that were taken out of a graph.
        self.numbers: deque[float] = deque(maxlen=8)
        # What it keeps from outside, and how many of its modules were called with gradients off.
        self.bytes = self.unrecorded = 0
        # The calls that the latest pass has left for the next.
        self.left_over: set[Recorded] = set()
        # The `with` or the decorator that last switched recording off.
        self.switch: Line | None = None
        # In the first passes, the value that each view of some memory held last.
        self.memory: MutableMapping[UntypedStorage, dict[object, Slot]] = (
            WeakKeyDictionary() if self.passes < EARLY_PASSES else {}
        )
        # Where a value with a graph was written into a weight, which keeps only its numbers.
        self.written_into: Line | None = None
        self.other_generators: Any = None
        self.gave_array = False
        # The latest number that could be a loss.
        self.last_scalar: tuple[Tensor, Slot] | None = None

    def link_multiples(self, args: Any) -> None:
        """Know `0.1 * term.item()` by its value: a round multiple of a number that is not round."""
        for value in (item for item in args if type(item) is float and not self.slot_of(item)):
            for number in self.numbers:
                if factor := round_factor(value, number):
                    self.finish(self.begin(lambda: operator.mul, (number, factor), {}), value)
                    break

    def has_number(self, item: Any) -> bool:
        return any(map(self.slot_of, item[:64] if isinstance(item, list) else [item]))

    def slot_of(self, item: Any) -> Slot | None:
        entry = self.slots.get(id(item))
        if not (entry and entry[0]() is item):
            return self._trace_back(item) if self.calls and type(item) is Tensor else None
        if not entry[1].call:
            return None
        # A graph that it has gained since comes from something that was not seen.
        return entry[1] if entry[1].computed or getattr(item, "grad_fn", None) is None else None

    def _trace_back(self, tensor: Tensor) -> Slot | None:
        """For a tensor that no recorded call gave, and that may come from one all the same."""
        if tensor.grad_fn is not None:
            slot = self._as_side_result(tensor)
        elif self.memory and not tensor.requires_grad and is_dense(tensor):
            slot = self._as_rewrapped(tensor) or self._as_stored_term(tensor)
        else:
            return None
        if slot:
            self.slots[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def _as_side_result(self, tensor: Tensor) -> Slot | None:
        number = torch_compat.node_number(tensor.grad_fn)
        call = next((call for call in reversed(self.calls) if number in call.nodes), None)
        if call is None or not is_dense(tensor):
            return None
        # A small one is copied, since a loss is often added to in place.
        numbers = tensor.detach().clone() if tensor.numel() == 1 else tensor.detach()
        call.outputs.append(Slot(weakref.ref(call), computed=True, side=SideResult(numbers)))
        return call.outputs[-1]

    def _as_stored_term(self, tensor: Tensor) -> Slot | None:
        """A number that a module has left in an attribute, and that has lost its graph there."""
        if not (tensor.dim() == 0 and tensor.is_floating_point()):
            return None
        for call in reversed(self.calls):
            module = call.target() if call.is_module and call.nodes else None
            if module is None or any(value is tensor for *_, value in call.attributes):
                continue
            if any(value is tensor for part in parts_of(module) for value in vars(part).values()):
                side = SideResult(tensor.detach().clone(), computed=False)
                call.outputs.append(Slot(weakref.ref(call), side=side))
                return call.outputs[-1]
        return None

    def _as_rewrapped(self, tensor: Tensor) -> Slot | None:
        """`Variable(x)` and `torch.Tensor(x)` are no torch functions, but keep the memory."""
        slot = self._views_sharing(tensor).get(_view_of(tensor))
        if not slot or not slot.call or not slot.computed:
            return slot if slot and slot.call else None
        call = Recorded(lambda: Tensor.detach, ((slot,), {}), [slot], line_here(), True, ())
        call.cuts, call.outputs = True, [Slot(weakref.ref(call))]
        self.calls.append(call)
        return call.outputs[0]

    def shares_a_result(self, tensor: Tensor) -> bool:
        """Whether it has the memory of a value with a graph, as `nn.Parameter(value)` has."""
        views = self._views_sharing(tensor) if self.memory and is_dense(tensor) else {}
        return any(slot.computed for slot in views.values())

    def _views_sharing(self, tensor: Tensor) -> dict[object, Slot]:
        return self.memory.get(tensor.untyped_storage(), {})

    def alias(self, tensor: Tensor, original: Tensor) -> None:
        """Replay a scaled loss as the loss itself."""
        if slot := self.slot_of(original):
            self.slots[id(tensor)] = (weakref.ref(tensor), slot)

    def outside(self, tensor: Tensor) -> Slot:
        entry = self.slots.get(id(tensor))
        if entry and entry[0]() is tensor and entry[1].held is not None:
            return entry[1]
        computed = tensor.grad_fn is not None
        slot = Slot(held=tensor.detach() if computed else tensor, computed=computed)
        self.slots[id(tensor)] = (weakref.ref(tensor) if computed else lambda: tensor, slot)
        self.bytes += 0 if tensor.is_nested else tensor.numel() * tensor.element_size()
        return slot

    def begin(self, target: Callable[[], Any], args: Any, kwargs: Any) -> Recorded:
        if len(self.calls) > MAX_CALLS:
            self.reset()
        if self.other_generators is None:
            self.other_generators = self.generators.states()
        inputs = []

        def place(item: Any) -> Any:
            slot = self.slot_of(item) or (isinstance(item, Tensor) and self.outside(item))
            inputs.extend([slot] if slot else [])
            return slot or item

        arguments = mapped((args, kwargs), place)
        line, recording = line_here(), torch.is_grad_enabled()
        call = Recorded(target, arguments, inputs, line, recording, autocast_state())
        call.switch = None if recording else self.switch
        return call

    def finish(self, call: Recorded, result: Any) -> None:
        if isinstance(result, float):
            call.outputs.append(Slot(weakref.ref(call)))
            self.slots[id(result)] = (lambda: result, call.outputs[0])
            if call.cuts and math.isfinite(result) and float(f"{result:.6g}") != result:
                self.numbers.append(result)
        for tensor in values_in(result):
            call.outputs.append(
                slot := Slot(weakref.ref(call), computed=tensor.grad_fn is not None)
            )
            # A view that is made with gradients off looks like a leaf, and is none.
            blind_view = call.gives_view and not (call.recording_gradients or call.writes)
            leaf = tensor.is_leaf and tensor.requires_grad and not blind_view
            call.new_leaf = id(tensor) if leaf else call.new_leaf
            if call.writes or not leaf:
                self.slots[id(tensor)] = (weakref.ref(tensor), slot)
                if self.passes < EARLY_PASSES and is_dense(tensor):
                    self.memory.setdefault(tensor.untyped_storage(), {})[_view_of(tensor)] = slot
            if tensor.grad_fn is not None:
                call.cuts = False
                if not tensor.is_nested and tensor.dim() == 0:
                    self.last_scalar, call.scalar = (tensor.detach(), slot), True
        call.cuts = call.cuts and bool(call.outputs or isinstance(result, np.ndarray | list))
        call.gives_array = isinstance(result, np.ndarray) and result.dtype.kind == "f"
        self.gave_array |= call.gives_array
        kept = call.is_module or call.gives_array or call.outputs or call.writes or call.cuts
        if kept or result is RAISED:
            self.calls.append(call)

    def take(self, loss: Tensor | None) -> Callable[[], Recording]:
        """Close the record at a backward pass. It is sorted out only if someone wants it."""
        for earlier in self.left_over:
            earlier.carried += 1
        calls, generators, slots = self.calls, self.other_generators, self.slots
        slot = None if loss is None else self.slot_of(loss)
        self.cut_lines = {call.line for call in calls if call.cuts}
        self.last_cut = next((call.line for call in calls if call.cuts), self.written_into)
        if len(calls) > self.most_calls:
            self.most_calls, self.grew_at = len(calls), self.passes
        self.passes += 1
        self.reset()
        # A generator's output is often used again after its critic's backward pass, and a second
        # loss may be ready before the first is differentiated.
        spent, wanted = _sources(calls, [slot]), []
        for value, old in slots.values():
            tensor = value()
            if tensor is None or not (call := old.call) or not (old.computed or call.cuts):
                continue
            first = call.is_module and all(source.held is not None for source in call.inputs)
            second = old.computed and call not in spent and tensor.dim() == 0
            # Or it is used again as it was detached for the critic.
            cut = call.cuts and call in spent and isinstance(tensor, Tensor)
            if call.carried < MAX_CARRIED and ((first and old.computed) or second or cut):
                wanted.append(old)
        if wanted:
            self.left_over = kept = _sources(calls, wanted)
            self.calls = [call for call in calls if call in kept]
            self.slots = {key: entry for key, entry in slots.items() if entry[1].call in kept}
        made: list[Recording] = []

        def recording() -> Recording:
            if not made:
                made.append(Recording(calls, slot, generators))
            return made[0]

        return recording

    def drop_outdated(self) -> None:
        """Forget the calls of modules whose weights have changed since."""
        if self.calls and self.left_over.issuperset(self.calls):
            gone: set[Slot] = set()
            for call in list(self.calls):
                moved = call.is_module and call.version != self.modules.version(call.target())
                if moved or not gone.isdisjoint(call.inputs):
                    gone.update(call.outputs)
                    self.calls.remove(call)
            self.left_over = set(self.calls)
            self.slots = {
                k: entry for k, entry in self.slots.items() if entry[1].call in self.calls
            }


def _view_of(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _sources(calls: list[Recorded], slots: Iterable[Slot | None]) -> set[Recorded]:
    """The calls that lead to these values."""
    needed, found = set(slots), set()
    for call in reversed(calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.inputs)
            found.add(call)
    return found
