"""Reads a little of a module's state at each call, without going through all of its parts."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic import torch_compat
from gradclinic.watching.record.events import reference
from gradclinic.watching.record.parts import parameters_of, parts_of

MAX_BUFFER = 2**14


@dataclass
class _Entry:
    # Takes the entry away when its module goes.
    watcher: Any
    has_weights: bool
    # A lazy or sharded weight is replaced, and is not among these.
    weights: list[Callable[[], Tensor | None]]
    with_buffers: list[Callable[[], nn.Module | None]]
    called: bool = False

    def trained(self) -> Tensor | None:
        """One of its weights that is not frozen. The next search begins there."""
        for place, held in enumerate(self.weights):
            if (weight := held()) is not None and weight.requires_grad:
                self.weights[0], self.weights[place] = held, self.weights[0]
                return weight
        return None


@dataclass
class _Chain:
    """Refers to a `Sequential`, which is made again if it was a slice such as `layers[:9]`."""

    whole: Callable[[], nn.Module | None]
    layers: list[Callable[[], nn.Module | None]]

    def __call__(self) -> nn.Module | None:
        if self.whole() is None:
            alive = [layer for held in self.layers if (layer := held()) is not None]
            if len(alive) == len(self.layers):
                again = nn.Sequential(*alive)
                self.whole = lambda: again
        return self.whole()


class ModuleStates:
    """Keeps no module alive."""

    def __init__(self) -> None:
        self.known: dict[int, _Entry] = {}

    def _entry(self, module: nn.Module) -> _Entry:
        key = id(module)
        if key not in self.known:
            weights = list(parameters_of(module))
            self.known[key] = _Entry(
                weakref.ref(module, lambda _: self.known.pop(key, None)),
                bool(weights),
                [reference(weight) for weight in weights if type(weight) is nn.Parameter],
                [weakref.ref(part) for part in parts_of(module) if torch_compat.buffers(part)],
            )
        return self.known[key]

    def reference(self, module: nn.Module) -> Callable[[], nn.Module | None]:
        """Weak, unless it has no weights: the module of `nn.MSELoss()(a, b)` is gone at once."""
        entry = self._entry(module)
        first, entry.called = not entry.called, True
        if not entry.has_weights:
            return lambda: module
        if first and type(module) is nn.Sequential:
            return _Chain(weakref.ref(module), [self.reference(layer) for layer in module])
        return weakref.ref(module)

    def version(self, module: nn.Module | None) -> int:
        """It changes when the weights are stepped."""
        weight = None if module is None else self._entry(module).trained()
        return 0 if weight is None else torch_compat.version(weight)

    def trains(self, module: nn.Module) -> bool:
        return self._entry(module).trained() is not None

    @staticmethod
    def attributes(module: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
        """The tensors and numbers that the user's `forward` may replace, each with its table."""
        own = (part for part in parts_of(module) if not type(part).__module__.startswith("torch."))
        tables = (table for part in own for table in (vars(part), torch_compat.buffers(part)))
        return [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if type(value) in (Tensor, int, float, bool, type(None))
            if getattr(value, "grad_fn", None) is None
        ]

    def buffer_copies(self, module: nn.Module) -> list[tuple[Tensor, Tensor]]:
        """Each small buffer, such as a running mean, with a copy of it."""
        if not (holders := self._entry(module).with_buffers):
            return []
        parts = (part for holder in holders if (part := holder()) is not None)
        buffers = [
            buffer.detach() if buffer.requires_grad else buffer
            for part in parts
            for buffer in torch_compat.buffers(part).values()
            if type(buffer) is Tensor and buffer.layout == torch.strided
            if buffer.dtype != torch.bool and buffer.numel() <= MAX_BUFFER
        ]
        return list(zip(buffers, torch_compat.float_copies(buffers), strict=True))
