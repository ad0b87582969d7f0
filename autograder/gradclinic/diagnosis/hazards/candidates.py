"""Proposes the coincidences that real data brings: blanks, constants, repeats and empty masks.

Each proposal changes whole arguments. One that leaves a domain is dropped by the search.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations

import torch
from torch import Tensor

from gradclinic.diagnosis.hazards.arguments import Argument
from gradclinic.diagnosis.hazards.domains import CONFIDENT, Domain
from gradclinic.diagnosis.hazards.edits import Edit
from gradclinic.diagnosis.hazards.properties import widened
from gradclinic.diagnosis.hazards.sites import CLASS_LOSSES, ignored_label
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import descendants

Domains = Mapping[Argument, Domain]


def candidates(domains: Domains) -> Iterator[list[Edit]]:
    """The likeliest first, for every argument, so that a search which is cut short loses least."""

    def each(family: Callable[[Argument, Domain], Iterator[Edit]]) -> Iterator[list[Edit]]:
        return ([edit] for pair in domains.items() for edit in family(*pair))

    yield from _equal_arguments(domains, 1)
    yield from each(_repeats)
    yield from each(_blank)
    yield from each(_levels)
    yield from each(_special_rows)
    yield from each(_constants)
    yield from _together(domains)
    yield from _equal_arguments(domains, -1)
    yield from each(_ends_of_sorted)
    yield from ([edit] for argument in domains for edit in _confident(argument, domains))


def _filled(argument: Argument, domain: Domain, level: float, gloss: str) -> Edit:
    """Set to `level` the columns whose range has it. A constant diagonal stays as it is."""
    given = widened(argument.numbers)
    numbers = torch.where(domain.fits(level), level, given)
    if domain.has("diagonal"):
        numbers.diagonal(dim1=-2, dim2=-1).copy_(given.diagonal(dim1=-2, dim2=-1))
    if level in domain.padding:
        # Two steps stay, since a language model's loss drops the first.
        numbers[:, :2] = given[:, :2]
    shown = bool(level) if argument.numbers.dtype == torch.bool else f"{level:.6g}"
    return Edit(argument, numbers, f"set to {shown}", gloss, level=level)


def _blank(argument: Argument, domain: Domain) -> Iterator[Edit]:
    if domain.levels is not None or not ((domain.low <= 0) & (domain.high >= 0)).any():
        return
    ndim, signless = argument.numbers.ndim, bool((domain.low >= 0).all())
    gloss = "a black {part}" if ndim >= 4 and signless else "an all-zero {part}"
    shape = argument.numbers.shape
    spectrogram = ndim == 4 and shape[1] == 1 and shape[2] != shape[3]
    if spectrogram or ndim == 3 or (ndim == 2 and shape[1] >= 1000):
        gloss += ", as in silence or padding"
    yield _filled(argument, domain, 0.0, gloss)


def _levels(argument: Argument, domain: Domain) -> Iterator[Edit]:
    levels = domain.levels or []
    if levels and domain.has("symmetric"):
        numbers = widened(argument.numbers).clone()
        numbers[..., 0, 1:] = numbers[..., 1:, 0] = levels[0]
        numbers[..., 0, 0] = numbers[..., 0, 0] if domain.has("diagonal") else levels[0]
        how = f"changed so that its first row and column are {levels[0]:g}"
        yield Edit(argument, numbers, how, "a node with no edges")
    for level in levels:
        yield _filled(argument, domain, level, _meaning(argument, levels, level))
    if levels and argument.numbers.ndim == 1:
        for position in (0, -1):
            lone = widened(argument.numbers).clone().fill_(levels[0])
            lone[position] = levels[1]
            yield Edit(argument, lone, f"set so that only one is {levels[1]:g}", "a class of one")
        distinct = domain.low + torch.arange(len(argument.numbers), device="cpu")
        yield Edit(argument, distinct, "made all different", "no two of one class")


def _meaning(argument: Argument, levels: list[float], level: float) -> str:
    for call, _ in argument.uses():
        if call.name in CLASS_LOSSES and ignored_label(call) == level:
            return "every label ignored"
    if len(levels) > 2 or 0 not in levels:
        return "one value throughout the {part}"
    mask = "an empty mask" if level == 0 else "a full mask"
    may_be_labels = argument.numbers.ndim == 1 and argument.numbers.dtype != torch.bool
    return f"one class, or {mask}" if may_be_labels else mask


def _special_rows(argument: Argument, domain: Domain) -> Iterator[Edit]:
    """The corners and the centre of a domain in which rows or matrices are bound together."""
    given = widened(argument.numbers)

    def axis(dim: int, index: int) -> Tensor:
        numbers = torch.zeros_like(given)
        numbers.select(dim, index).fill_(1)
        return numbers

    if kept := domain.has("probabilities"):
        yield Edit(argument, axis(kept.dim, 0), "made one-hot", "all weight on the first class")
        even = torch.full_like(given, 1 / given.shape[kept.dim])
        yield Edit(argument, even, "made uniform", "equal probabilities")
    elif kept := domain.has("unit norm"):
        for index, which in ((0, "first"), (-1, "last")):
            yield Edit(argument, axis(kept.dim, index), f"turned along the {which} axis")
    if domain.has("definite") or domain.has("orthogonal"):
        scale = given.diagonal(dim1=-2, dim2=-1).mean() if domain.has("definite") else 1
        identity = torch.eye(given.shape[-1], device="cpu") * scale
        yield Edit(argument, identity, "made a multiple of the identity", "equal eigenvalues")


def _repeats(argument: Argument, domain: Domain) -> Iterator[Edit]:
    """Many pairs at once, since whether a cosine rounds to 1 differs from row to row."""
    given = argument.numbers
    if domain.levels is not None and not (given.is_floating_point() and len(domain.levels) > 2):
        return
    for dim in dict.fromkeys((0, max(given.ndim - 2, 0)) if given.ndim <= 3 else (0,)):
        size, rows = given.shape[dim], "rows" if given.ndim > 1 else "entries"
        if size < 2:
            continue
        position = torch.arange(size, device="cpu")
        pairs = given.index_select(dim, position // 2 * 2)
        yield Edit(argument, pairs, "made equal to the one before", f"two equal {rows}")
        if given.ndim > 1:
            signs = (1 - position % 2 * 2).view(-1, *[1] * (given.ndim - dim - 1))
            yield Edit(argument, pairs * signs, "made minus the one before", "two opposite rows")
        if size > 2 and 1 < given.ndim <= 3:
            yield Edit(argument, given.narrow(dim, 0, 1), "made equal to the first", "equal rows")
        if size > 2 and dim == given.ndim - 2 and given.shape[-1] in (2, 3):
            wide, share = widened(given), (position / (size - 1))[:, None]
            line = wide[..., :1, :] * (1 - share) + wide[..., -1:, :] * share
            yield Edit(argument, line, "put on the line from the first point to the last")


def _constants(argument: Argument, domain: Domain) -> Iterator[Edit]:
    """A power of two has a variance of exactly 0, and other numbers may have one below it."""
    if domain.levels is not None or argument.numbers.is_complex() or domain.low.isinf().any():
        return
    given, low, high = widened(argument.numbers), float(domain.low.min()), float(domain.high.max())
    typical = float(given.abs().median()) or high
    flat = "a flat {part}" if given.ndim >= 4 else "a constant {part}"
    inside = [2.0 ** round(math.log2(typical))] if typical > 0 else []
    inside += [float(f"{typical * factor:.3g}") for factor in (1, 1.1, -1)]
    for level in dict.fromkeys(inside):
        if low < level < high:
            yield _filled(argument, domain, level, flat)
    for level, end in ((high, "top"), (low, "bottom")):
        if level and not domain.slack:
            yield _filled(argument, domain, level, f"the {end} of its range")


def _ends_of_sorted(argument: Argument, domain: Domain) -> Iterator[Edit]:
    if domain.levels is None and (domain.has("rising") or domain.has("sorted")):
        given = widened(argument.numbers)
        ends = (given.min(), domain.low.min(), "bottom"), (given.max(), domain.high.max(), "top")
        for seen, level, end in ends:
            numbers = torch.where(given == seen, level, given)
            yield Edit(argument, numbers, f"set to {level:.6g}", f"the {end} of its range")


def _confident(argument: Argument, domains: Domains) -> Iterator[Edit]:
    """One score as training leaves it, where the function squashes it."""
    domain, given = domains[argument], argument.numbers
    if not domain.high.max() < CONFIDENT <= domain.high.max() + domain.slack:
        return
    uses = [call for call, _ in argument.uses()]
    near = {*uses, *descendants(uses, stop=lambda call: call.name not in ops.SCALINGS)}
    if not any(call.name in ops.SATURATING | ops.SOFTMAXES for call in near):
        return
    # The first sample's score for its own class, where some argument may hold the labels.
    labels = (one.numbers for one in domains if one.numbers.dtype == torch.int64)
    classes = [int(y.flatten()[0]) for y in labels if y.ndim == given.ndim - 1]
    for level, column in ((CONFIDENT, 0), (-CONFIDENT, 0), *((CONFIDENT, c) for c in classes)):
        if column == 0 or 0 < column < given.shape[1]:
            numbers = given.clone()
            numbers[(0, column)[: given.ndim]] = level
            yield Edit(argument, numbers, f"set to {level:g}", "a confident score")


def _equal_arguments(domains: Domains, sign: int) -> Iterator[list[Edit]]:
    tried = set()
    for one, other in permutations(domains, 2):
        source = other.numbers
        if one.numbers.shape[1:] != source.shape[1:] or one.numbers.ndim != source.ndim:
            continue
        if not (one.numbers.is_floating_point() or one.numbers.is_complex()):
            continue
        if source.is_complex() != one.numbers.is_complex() or (other, one) in tried:
            continue
        numbers = widened(one.numbers).clone()
        shared = min(len(numbers), len(source))
        numbers[:shared] = sign * widened(source[:shared])
        # Of two batches from one source, each has a few entries outside the other's range.
        if not numbers.is_complex():
            fits = domains[one].fits(numbers)
            if fits.double().mean() >= 0.5:
                numbers = torch.where(fits, numbers, widened(one.numbers))
        if domains[one].holds(numbers):
            if torch.equal(numbers[:shared], sign * widened(source[:shared])):
                tried.add((one, other))
            how = "equal" if sign > 0 else "opposite"
            yield [Edit(one, numbers, f"made {how} to {other.name}", f"two {how} arguments")]


def _together(domains: Domains) -> Iterator[list[Edit]]:
    """All arguments blank at once, as when a prediction and its target are both empty."""
    edits = []
    for argument, domain in domains.items():
        blanks = [*_blank(argument, domain)]
        if 0 in (domain.levels or ()):
            blanks = [_filled(argument, domain, 0.0, "an empty {part}")]
        edits += [edit for edit in blanks if domain.holds(edit.applied())]
    if len(edits) > 1:
        yield edits
    # Equal rows along an axis have a cosine of exactly 1, whatever the rounding.
    firsts = (
        next(
            (edit for edit in _special_rows(argument, domain) if domain.holds(edit.applied())), None
        )
        for argument, domain in domains.items()
    )
    if len(edits := [edit for edit in firsts if edit]) > 1:
        yield edits
