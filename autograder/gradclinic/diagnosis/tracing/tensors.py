"""Helpers that read, compare and make tensors of any layout: dense, sparse or nested."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        value = (value.start, value.stop)
    elif isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def numbers_in(value: Any, path: str = "output", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, array and float in what the user's function returned, with its name."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, (float, np.floating, np.ndarray)):
        if np.asarray(value).dtype.kind in "fciu":
            yield path, torch.tensor(np.array(value))
    elif depth:
        parts: list[tuple[str, Any]] = []
        if isinstance(value, Mapping):
            parts = [(f"[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, (list, tuple)):
            parts = [(f"[{i}]", item) for i, item in enumerate(value)]
        elif dataclasses.is_dataclass(value):
            parts = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
        elif hasattr(value, "__dict__") and not callable(value):
            parts, depth = [(f".{key}", item) for key, item in vars(value).items()], min(depth, 3)
        for step, item in parts:
            yield from numbers_in(item, path + step, depth - 1)


def is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, with strides and numbers."""
    return tensor.layout == torch.strided and not (
        tensor.is_nested or tensor.is_meta or tensor.is_quantized
    )


def entries(tensor: Tensor) -> Tensor:
    """The stored numbers, as a real, strided tensor outside the graph."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() == 1:  # float8 has no arithmetic
        return tensor.float()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def magnitude(tensor: Tensor | None) -> float:
    """The largest absolute value: NaN if any entry is, and 0 for no tensor."""
    if tensor is None or tensor.numel() == 0:
        return 0.0
    values = entries(tensor)
    if values.numel() == 0:
        return 0.0
    # Torch has no such reduction for its wider unsigned types.
    low, high = (values if values.dtype.is_signed else values.double()).aminmax()
    return max(-float(low), float(high))


def wide(tensor: Tensor) -> Tensor:
    """A dense float64 copy on the CPU, in which to do sums."""
    return entries(tensor if tensor.is_nested else tensor.detach().to_dense()).to(
        "cpu", torch.float64, copy=True
    )


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """All their numbers in one float64 vector."""
    return torch.cat([wide(tensor).flatten() for tensor in tensors])


def same(first: Tensor, second: Tensor) -> bool:
    """Whether they are exactly equal, with NaN equal to NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = entries(first), entries(second)
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def differ(actual: Tensor, reference: Tensor) -> bool:
    """Whether they differ by more than another order of summation could explain."""
    if actual.shape != reference.shape:
        return False
    if not is_continuous(reference.dtype):
        return not torch.equal(actual, reference)
    epsilon = torch.finfo(reference.dtype).eps
    actual, reference = wide(actual), wide(reference)
    finite = reference.isfinite()
    relative = max(1e-3, 8 * epsilon) * reference[finite].norm()
    absolute = min(1e-3, 30 * epsilon) * reference.numel() ** 0.5
    return not (actual - reference)[finite].norm() <= relative + absolute


@dataclass(frozen=True)
class Summary:
    """Enough of a tensor's values to say what an operation received."""

    count: int
    nans: int
    infinities: int
    zeros: int
    low: float
    high: float
    smallest: float
    # All the different values, if they were counted and are few.
    distinct: tuple[float, ...] = ()

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infinities)

    @property
    def span(self) -> str:
        if self.low == self.high:
            return f"{self.low + 0.0:.3g}"
        if self.distinct:
            return " or ".join(dict.fromkeys(f"{value + 0.0:.3g}" for value in self.distinct))
        return f"values from {self.low + 0.0:.3g} to {self.high + 0.0:.3g}"


def summarise(tensor: Tensor) -> Summary:
    values = entries(tensor)
    values = values if values.is_floating_point() else values.float()
    count, nans, infinities = values.numel(), 0, 0
    if not math.isfinite(magnitude(values)):
        nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
        values = values[values.isfinite()]
    if values.numel() == 0:
        return Summary(count, nans, infinities, 0, math.nan, math.nan, math.nan)
    low, high = map(float, values.aminmax())
    zeros = values.numel() - int(values.count_nonzero())
    return Summary(count, nans, infinities, zeros, low, high, float(values.abs().min()))


def noise_like(tensor: Tensor, generator: torch.Generator, shrink: float = 1) -> Tensor:
    """Contiguous normal numbers, drawn without touching the user's random state."""
    kind = torch.complex64 if tensor.is_complex() else torch.float32
    drawn = torch.randn(tensor.shape, generator=generator, dtype=kind, device="cpu")
    return (drawn if shrink == 1 else drawn / shrink).to(tensor.device, tensor.dtype)


def keep_symmetry(step: Tensor, values: Tensor) -> Tensor:
    """Make `step` symmetric if `values` is, since its user may read only one triangle."""
    if values.ndim < 2 or values.shape[-1] != values.shape[-2] or not values.numel():
        return step
    first = values[(0,) * (values.ndim - 2)]
    if not torch.allclose(first[0], first[:, 0], 1e-4, 1e-6) or (first == first[0, 0]).all():
        return step
    return (step + step.mT) / 2 if torch.allclose(values, values.mT, 1e-4, 1e-6) else step


def seeded(seed: int) -> torch.Generator:
    # Far from the small seeds that people use, or the noise would equal their inputs.
    return torch.Generator().manual_seed(0x5EED_C11C + seed)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def round_factor(value: float, number: float) -> float | None:
    """The factor of three digits or fewer by which `number` gives `value`, if there is one."""
    factor = float(f"{value / number:.3g}") if number else 0.0
    return factor if factor and math.isclose(factor * number, value, rel_tol=1e-13) else None
