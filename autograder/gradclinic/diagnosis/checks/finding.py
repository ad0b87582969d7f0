"""A finding, and what the rest of the package needs to know about each kind of finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from gradclinic.diagnosis.tracing.source_lines import SourceLine

Surrogate = Literal["straight-through", "stop-gradient", "gradient-edit"]
SURROGATES: tuple[str, ...] = get_args(Surrogate)
# Added to the rank of a finding that may be meant, to put it after those that are surely faults.
SURROGATE_RANK = 100


@dataclass(frozen=True)
class Finding:
    """`message` gives the evidence and `remedy` the usual cure. `source` is the text of the line.

    `tensors` names those whose gradient is affected. `surrogate` is set where the fault has the
    shape of a well-known trick, and so may be meant. If it is inside an installed package,
    `library` gives the place, as in "timm/layers/drop.py:160", and the line is the user's call.
    """

    kind: str
    message: str
    filename: str | None = None
    lineno: int | None = None
    source: str | None = None
    tensors: tuple[str, ...] = ()
    remedy: str = ""
    surrogate: Surrogate | None = None
    module: str | None = None
    library: str | None = None
    library_source: str | None = None


@dataclass(frozen=True)
class Kind:
    """A kind of finding. Each is defined, as `KIND`, by the module of the same name."""

    name: str
    # Findings are listed lowest first, so a likely root cause has a low rank.
    rank: int
    # The few words that mark it in the picture of the graph.
    mark: str
    # With no call to mark, the tensors are marked instead.
    marks_tensors: bool = False
    # The gradient is still the true slope, so that finite differences can go on to check it.
    keeps_slope: bool = False
    # The picture that a notebook shows after the graph.
    picture: Literal["", "gradient_map", "gradient_sizes"] = ""


class Draft(NamedTuple):
    """A finding about a hand-written function, or an error, that has no tensors yet."""

    kind: Kind
    message: str
    remedy: str
    line: SourceLine | None = None
    surrogate: Surrogate | None = None
    # It is right for the one upstream gradient that it was given in this pass.
    latent: bool = False


def listed(names: Sequence[str], most: int = 3) -> str:
    """Names in prose: "a, b and c", or "a, b, c and 9 more"."""
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
