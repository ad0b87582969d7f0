"""What is known so far about one function. Every check reads it and adds to it."""

from dataclasses import dataclass, field

from gradclinic.diagnosis.checks.finding import Finding, Kind, Surrogate, listed
from gradclinic.diagnosis.experiments.baseline import Baseline
from gradclinic.diagnosis.tracing.packages import package_path
from gradclinic.diagnosis.tracing.source_lines import SourceLine
from gradclinic.diagnosis.tracing.tape import Call


@dataclass
class Entry:
    """A finding, with its place on the tape and the mask of the tensors that it affects."""

    finding: Finding
    kind: Kind
    call: Call | None
    affected: int
    # The gradient of this very pass is right, by luck.
    latent: bool = False


@dataclass
class Case(Baseline):
    entries: list[Entry] = field(default_factory=list)
    # The watched tensors that a finding or a note has accounted for.
    explained: int = 0
    # False once a finding shows that the gradient differs from the slope.
    exact: bool = True
    # False if a check failed for a reason of our own, so that a tick would claim too much.
    complete: bool = True

    @property
    def unexplained(self) -> int:
        """The watched tensors that get no gradient, for a reason that is still unknown."""
        return self.no_gradient & ~self.explained

    def names(self, mask: int) -> str:
        return listed(self.subject.named(mask))

    def user_line(self, call: Call | None) -> SourceLine | None:
        """The user's line that led to a call, or else the one that asked for this diagnosis."""
        if call and call.line and not package_path(call.line.filename):
            return call.line
        return self.subject.caller

    def report(
        self,
        kind: Kind,
        message: str,
        remedy: str,
        affected: int,
        call: Call | None = None,
        line: SourceLine | None = None,
        surrogate: Surrogate | None = None,
    ) -> None:
        """Add a finding about the `affected` tensors. It names `line`, or else the call's."""
        line = line or (call.blame if call else None)
        inside = None
        if line and (line.library or package_path(line.filename)):
            inside = line.library or line
            if not line.library:
                line = self.user_line(call) or line
        finding = Finding(
            kind.name,
            message,
            filename=line.filename if line else None,
            lineno=line.lineno if line else None,
            source=line.source if line else None,
            tensors=self.subject.named(affected),
            remedy=remedy,
            surrogate=surrogate,
            module=(call.module or None) if call else None,
            library=_place(inside) if inside else None,
            library_source=inside.source if inside else None,
        )
        self.entries.append(Entry(finding, kind, call, affected))
        self.explained |= affected
        self.exact = self.exact and kind.keeps_slope


def _place(line: SourceLine) -> str:
    return f"{package_path(line.filename) or line.filename}:{line.lineno}"
