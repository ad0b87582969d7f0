"""`watch()`: a context manager that watches the training inside it."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gradclinic import torch_compat
from gradclinic.watching import results
from gradclinic.watching.history import History
from gradclinic.watching.observer import Observer
from gradclinic.watching.record.events import Listener
from gradclinic.watching.record.ledger import GradientLedger
from gradclinic.watching.record.patches import Patches
from gradclinic.watching.rules.rule import RunFinding, Scene
from gradclinic.watching.rules.rulebook import RULES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

# After so many errors of its own, the watch gets out of the run's way.
MAX_ERRORS = 20
_open: list["WatchedRun"] = []


def watch(
    *,
    accept: str | Iterable[str] = (),
    save_to: str | os.PathLike[str] = ".",
    replay: bool = True,
    quiet: bool = False,
) -> "WatchedRun":
    """Watch the training in a `with` block, and tell of each fault when it is seen.

    `accept` turns findings into notes: each entry is a kind, or "FILE:LINE". The step with the
    first inf or NaN is saved in the folder `save_to`. With `replay=False` no forward pass is ever
    run a second time, which leaves out the one-step kinds. `quiet` prints nothing.
    """
    entries = [accept] if isinstance(accept, str) else list(accept)
    accepted = [results.checked_acceptance(entry) for entry in entries]
    return WatchedRun(accepted, Path(save_to).absolute(), replay, quiet)


class WatchedRun:
    """`findings` lists the faults so far, root cause first. `notes` lists what may be meant, what
    was accepted, and what could not be checked.
    """

    def __init__(self, accept: list[str], folder: Path, replay: bool, quiet: bool) -> None:
        self.findings: list[RunFinding] = []
        self._accept, self._quiet, self._errors = accept, quiet, 0
        self._ledger = GradientLedger(self._announce)
        self._scene = Scene(self._ledger, self._add, folder, replay)
        self.notes = self._scene.notes
        self._history = History(self._ledger)
        self._listeners: list[Listener] = []
        # By event, the listeners that do something about it.
        self._hearing: dict[str, list[tuple[Listener, Callable[[Any], None]]]] = {}
        self._observer: Observer | None = None
        self._on_change: Callable[[], None] = lambda: None
        self._used = False

    @property
    def steps(self) -> int:
        return self._ledger.step

    def __enter__(self) -> Self:
        if self._used:
            raise RuntimeError("a run can be watched once: call watch() again")
        self._used = True
        if lacking := torch_compat.WATCHING.missing():
            self._scene.note(
                f"not checked: everything, because this torch lacks {', '.join(lacking)}"
            )
            return self
        if _open:  # the outer one rests, and is given this one's findings
            _open[-1]._rest(True)
        self._observer = Observer(self._scene, Patches(self._own_error))
        self._listeners = [*(rule(self._scene) for rule in RULES), self._history]
        _open.append(self)
        try:
            self._observer.install()
            self._observer.recorder.listen()
        except BaseException:
            self._detach()
            raise
        return self

    def _rest(self, resting: bool) -> None:
        if self._observer:
            self._observer.recorder.pause()
            self._observer.patches.active = not resting
            self._ledger.accept_all()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not (observer := self._observer):
            return
        ended_well = isinstance(error, SystemExit) and not error.code
        try:
            observer.optimisers.remove_trap()
            observer.recorder.pause()
            observer.patches.call(self._announce, "finish", None if ended_well else error)
        finally:
            self._detach()
        if _open:
            _open[-1]._rest(False)
            _open[-1]._adopt(self)

    def _detach(self) -> None:
        if observer := self._observer:
            observer.recorder.pause()
            observer.patches.active = False
            observer.patches.remove()
            observer.recorder.log.reset()
            observer.recorder.log.blind.clear()
            _open.remove(self)
        self._observer, self._listeners, self._hearing = None, [], {}
        self._scene.let_go()

    def _adopt(self, inner: "WatchedRun") -> None:
        self.findings += inner.findings
        self._ledger.step += inner._ledger.step
        self._ledger.passes += inner._ledger.passes
        self._on_change()

    def _announce(self, name: str, event: Any) -> None:
        if name not in self._hearing:
            silent = getattr(Listener, name)
            self._hearing[name] = [
                (x, getattr(x, name))
                for x in self._listeners
                if getattr(type(x), name) is not silent
            ]
        for listener, hear in self._hearing[name]:
            try:
                hear(event)
            except Exception as error:
                log.debug("%s failed", type(listener).__name__, exc_info=True)
                self._listeners = [other for other in self._listeners if other is not listener]
                self._hearing = {}
                what = getattr(listener, "kind", "") or type(listener).__name__
                self._scene.note(f"not checked: {what} from step {self.steps}, {_because(error)}")

    def _own_error(self, error: Exception) -> None:
        """The record now has a gap, from which the rules might infer anything."""
        self._errors += 1
        self._ledger.accept_all()
        self._scene.note(f"not checked: some events, {_because(error)}")
        if self._errors >= MAX_ERRORS and self._observer:
            self._observer.patches.active = False
            self._scene.note(f"not checked: everything from step {self.steps}, after those errors")

    def _add(self, finding: RunFinding) -> None:
        finding = replace(finding, rank=self._scene.rank())
        if results.is_accepted(asdict(finding), self._accept):
            self._scene.note(f"accepted: {finding.message}")
            return
        self.findings.append(finding)
        self.findings.sort(key=lambda item: results.priority(item.kind, item.step))
        if not self._quiet:
            with suppress(OSError, ValueError):
                # In one piece, since ranks that share a terminal tell of it at the same time.
                print(results.describe(asdict(finding)) + "\n", end="", file=sys.stderr, flush=True)
        self._on_change()

    def _plain(self) -> dict[str, Any]:
        return {
            "format": results.FORMAT,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": list(self.notes),
            "steps": self.steps,
            "backward_passes": self._ledger.passes,
        }

    def __repr__(self) -> str:
        plain = self._plain()
        parts = [results.headline(plain), *map(results.describe, plain["findings"])]
        notes = "\n".join(results.row("note", note) for note in self.notes)
        return "\n\n".join([*parts, notes] if notes else parts)

    def raise_if_faulty(self) -> None:
        """Fail a test if there is any finding. Raises RuntimeError if no training was seen."""
        __tracebackhide__ = True
        if self.findings:
            raise AssertionError(repr(self))
        if not self.steps and not self._ledger.passes:
            raise RuntimeError(repr(self))

    def plot(self) -> "Figure":
        """The size of the gradient and of the update over the steps, with the findings marked."""
        from gradclinic.plots.training_run import training_run

        if not self._history.series:
            raise ValueError(
                "there is nothing to draw, because no optimiser stepped with a gradient"
            )
        marks = [(f.step, f.kind + f", line {f.lineno}" * bool(f.lineno)) for f in self.findings]
        return training_run(self._history.series, marks)


def _because(error: Exception) -> str:
    return f"because gradclinic itself failed with {type(error).__name__}: {str(error)[:160]}"


def _forget_in_child() -> None:
    """A forked process, such as a DataLoader's worker, runs unwatched."""
    for run in _open[::-1]:
        run._detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
