"""Measures many tensors at once, with one wait for each device and no change to any of them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradclinic import torch_compat

SAMPLE = 256
_PLAIN = (Tensor, nn.Parameter)
_DEVICES = ("cuda", "mps", "xpu")
# From this size on, BLAS reads a tensor faster than `norm` does.
_LARGE = 2**15
_SHORTEST_STRIDE = 100
_HUGE = 1e8


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it has numbers that can be read here, unlike a sharded, lazy or fake one."""
    if type(tensor) not in _PLAIN or tensor.is_nested:
        return False
    return tensor.is_cpu or tensor.device.type in _DEVICES


def is_dense(tensor: Tensor) -> bool:
    plain = is_ordinary(tensor) and tensor.layout is torch.strided
    return plain and torch_compat.has_storage(tensor)


def is_from_numpy(tensor: Tensor | None) -> bool:
    return tensor is not None and is_dense(tensor) and not tensor.untyped_storage().resizable()


def _numbers(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sizes(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's norm. It is inf or NaN only if an entry is."""
    found, tensors = [0.0] * len(tensors), list(tensors)
    groups: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad:
            tensor = tensors[index] = tensor.detach()
        usual = type(tensor) in _PLAIN and tensor.dtype is torch.float32 and tensor.is_cpu
        if not usual or tensor.layout is not torch.strided:
            tensor = tensors[index] = _numbers(tensor)
            groups[tensor.device, tensor.dtype].append(index)
        elif tensor.numel() >= _LARGE and tensor.is_contiguous():
            flat = tensor.view(-1)
            found[index] = math.sqrt(flat.dot(flat).item())
        else:
            groups[None].append(index)
    for indices in groups.values():
        norms = torch.stack(torch_compat.norms([tensors[index] for index in indices]))
        for index, norm in zip(indices, norms.tolist(), strict=True):
            found[index] = norm
    for index, size in enumerate(found) if math.inf in found else ():
        if size == math.inf:  # perhaps only the sum of squares overflowed
            found[index] = tensors[index].abs().max().item()
    return found


def crossing_stride(matrix: Tensor) -> int:
    """A stride through its entries that meets every row and every column. 0 if none pays."""
    if not matrix.is_cpu or matrix.dtype != torch.float32 or matrix.dim() != 2:
        return 0
    rows, columns = matrix.shape
    strides = range(min(rows, columns), _SHORTEST_STRIDE, -1)
    return next((stride for stride in strides if math.gcd(stride, columns) == 1), 0)


def estimated_sizes(tensors: Sequence[Tensor], strides: Sequence[int]) -> list[float]:
    """As `sizes`, but a matrix with a `crossing_stride` is read at those entries alone.

    That is for the gradient of a linear layer, in which an inf or NaN fills a row or a column. An
    estimate that is zero, or that is near to overflowing, is replaced by the whole norm.
    """
    parts = [
        _crossing(t, stride) if stride else t for t, stride in zip(tensors, strides, strict=True)
    ]
    found = sizes(parts)
    for index, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
        if part is not tensor:
            size = found[index] * math.sqrt(strides[index])
            found[index] = size if 0 < size < _HUGE else sizes([tensor])[0]
    return found


def _crossing(tensor: Tensor, stride: int) -> Tensor:
    if tensor.requires_grad or tensor.layout is not torch.strided or not tensor.is_contiguous():
        return tensor
    return tensor.as_strided([-(-tensor.numel() // stride)], [stride])


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(map(math.isfinite, sizes(tensors)))


@torch.no_grad()
def samples(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Evenly spread entries of each tensor, in float64 on the CPU. One shape, one set of places."""
    parts = [_sample(tensor) for tensor in tensors]
    by_device = defaultdict(list)
    for index, part in enumerate(parts):
        by_device[part.device, part.dtype].append(index)
    for indices in by_device.values():
        joined = torch.cat([parts[index] for index in indices]).cpu().double()
        pieces = joined.split([parts[index].numel() for index in indices])
        for index, piece in zip(indices, pieces, strict=True):
            parts[index] = piece
    return parts


def _sample(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return torch.full((min(tensor.numel(), SAMPLE),), math.nan, device="cpu")
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    flat = (tensor.real if tensor.is_complex() else tensor).reshape(-1)
    stride = max(1, flat.numel() // SAMPLE)
    # An odd stride visits every column of a matrix whose width is a power of two.
    return flat[:: stride - 1 + stride % 2][:SAMPLE]


def same_numbers(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 0, 0, equal_nan=True).all())


def total(norms: Sequence[float]) -> float:
    return math.hypot(*norms)
