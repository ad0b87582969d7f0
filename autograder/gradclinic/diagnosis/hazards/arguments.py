"""Finds the tensors in a function's arguments that are data, and puts others in their place."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.copies import exact_copy
from gradclinic.diagnosis.tracing.tape import Call, Value
from gradclinic.diagnosis.tracing.tensors import is_plain

MAX_DEPTH = 6
_WEIGHTED = (ops.LAYERS | ops.EMBEDDINGS | {"rms_norm", "prelu"}) - {"bilinear", "addmm"}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow"}
_TRANSPOSES = {"t", "T", "mT", "transpose"}


@dataclass(eq=False)
class Argument:
    """A tensor that was passed. `watched` is itself, or the leaf that stands in for it."""

    name: str
    tensor: Tensor
    watched: Tensor
    # What it is on the first tape, if the pass read it.
    value: Value | None
    # It may be changed: it is dense, the pass read it, and it is no weight.
    is_data: bool
    # Its numbers before the first pass, which may have written into it.
    start: Tensor

    @cached_property
    def numbers(self) -> Tensor:
        return self.start.cpu()

    def copy(self, numbers: Tensor | None = None) -> Tensor:
        """A new leaf like the given tensor, with its own numbers or with these."""
        if not self.is_data:
            return exact_copy(self.start).requires_grad_(self.tensor.requires_grad)
        leaf = torch.empty_like(self.start).copy_(self.start if numbers is None else numbers)
        return leaf.requires_grad_(self.tensor.requires_grad)

    def uses(self) -> Iterator[tuple[Call, Value]]:
        """The calls that read its numbers, however rearranged, each with the value that it read."""
        pending, seen = [self.value] if self.value else [], set()
        while pending:
            value = pending.pop()
            for call in value.users:
                if call.name not in ops.REARRANGEMENTS or (
                    call.name == "getitem" and call.inputs[0] is not value
                ):
                    yield call, value
                elif call not in seen:
                    seen.add(call)
                    pending += call.outputs


def find_arguments(case: Case, given: Any) -> list[Argument]:
    """The tensors in `given` of which each run needs its own copy. Weights are not among them."""
    subject, found = case.subject, {}
    stand_ins = {id(tensor): subject.tensors[i] for i, tensor in subject.originals.items()}
    held = {id(t) for m in subject.snapshot.modules for t in (*m.parameters(), *m.buffers())}

    def visit(tensor: Tensor) -> Tensor:
        watched = stand_ins.get(id(tensor), tensor)
        value, saved = case.tape.outside.get(id(watched)), subject.snapshot.tensors.get(id(watched))
        weight = isinstance(tensor, nn.Parameter) or id(tensor) in held
        data = bool(value and not weight and is_plain(tensor) and not _is_weight(value, tensor))
        if saved and (data or id(tensor) in stand_ins):
            name = subject.name_of(tensor) or "an argument"
            found[id(tensor)] = Argument(name, tensor, watched, value, data, saved.values)
        return tensor

    replaced(given, visit)
    return list(found.values())


def _is_weight(value: Value, tensor: Tensor) -> bool:
    """Whether a plain tensor is used as a layer uses its weight or its bias."""

    def applied_to_other_data(call: Call, operand: Value) -> bool:
        others = [other for other in call.inputs if other is not operand]
        return bool(others and call.outputs) and not others[0].live & value.live

    def multiplies(call: Call, operand: Value) -> bool:
        second = call.name in ("matmul", "mm") and call.inputs[-1] is operand
        return second and applied_to_other_data(call, operand)

    for call in value.users:
        if call.name in _WEIGHTED and call.inputs[0] is not value and tensor.is_floating_point():
            return True
        if not tensor.requires_grad or not call.outputs:
            continue
        result, vector = call.outputs[0], sum(size > 1 for size in tensor.shape) <= 1
        broadcast = call.name in _ARITHMETIC and vector and len(result.shape) > tensor.ndim
        if broadcast and applied_to_other_data(call, value):
            return True
        if tensor.ndim <= 2 and multiplies(call, value):
            return True
        for user in result.users if call.name in _TRANSPOSES and tensor.ndim == 2 else ():
            # Two batches of one shape are being compared, as in a contrastive loss.
            if multiplies(user, result) and user.inputs[0].shape != value.shape:
                return True
    return False


def replaced(item: Any, change: Callable[[Tensor], Tensor], depth: int = MAX_DEPTH) -> Any:
    """`item` with each tensor changed. Only the containers on the way to a change are copied."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, PackedSequence):
        return item._replace(data=change(item.data))
    parts = _parts(item) if depth else {}
    new = {key: replaced(part, change, depth - 1) for key, part in parts.items()}
    changed = {key: part for key, part in new.items() if part is not parts[key]}
    if not changed:
        return item
    if isinstance(item, tuple):
        return getattr(type(item), "_make", type(item))(new.values())
    twin = copy.copy(item)
    for key, part in changed.items():
        if isinstance(item, MutableMapping | list):
            twin[key] = part
        else:
            vars(twin)[key] = part
    return twin


def _parts(item: Any) -> dict[Any, Any]:
    if isinstance(item, MutableMapping):
        return dict(item.items())
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    machinery = callable(item) or type(item).__module__.partition(".")[0] in ("torch", "builtins")
    attributes = None if machinery else getattr(item, "__dict__", None)
    return dict(attributes) if isinstance(attributes, dict) else {}
