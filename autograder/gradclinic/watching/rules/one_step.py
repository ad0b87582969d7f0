"""Gives an early forward pass to `diagnose`, and sorts what it finds into faults and claims."""

import gc
from dataclasses import replace
from itertools import takewhile

from gradclinic.diagnosis.checks.case import Case, Entry
from gradclinic.diagnosis.checks.dead import normalises_one_entry
from gradclinic.diagnosis.tracing.tape import bits
from gradclinic.watching.record.events import Backward, OptimiserStep
from gradclinic.watching.record.sites import Line, best, site_at, site_raised
from gradclinic.watching.replay import gathers
from gradclinic.watching.replay.examine import NotReplayable, examined
from gradclinic.watching.replay.recording import Recording, autocast_state
from gradclinic.watching.rules import intent
from gradclinic.watching.rules.claims import Claims, CutClaim
from gradclinic.watching.rules.lost_result import lost_result
from gradclinic.watching.rules.old_graph import tell_of_old_graph
from gradclinic.watching.rules.rule import Rule, Scene, site_of
from gradclinic.watching.rules.trained_critic import TrainedCritic

MAX_SITES = 4
TRIES = 3
MAX_LATE = 2
# Other rules have better evidence for these.
_LEFT_TO_OTHERS = ("unused", "nonfinite", "nonleaf", "optimiser")
_CUTS = ("detached", "nondifferentiable", "dead")
MANY_ENTRIES = 2**23


class OneStep(Rule):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.tries: dict[object, int] = {}
        self.cut_lines: set[Line | None] = set()
        self.late = 0
        self.judge, self.critics = Claims(scene), TrainedCritic(scene)

    def backward(self, event: Backward) -> None:
        # One helper may make the passes of several losses.
        key = (event.site.lines[:2], *(w for w in event.reached[:1] if w.updaters))
        tries = self.tries.get(key, 0)
        lines = self.scene.recorder.log.cut_lines
        new, self.cut_lines = lines - self.cut_lines, self.cut_lines | lines
        if tries >= TRIES and event.number == 1 and event.finite:
            self._examine_early_cuts(event)
        elif tries >= TRIES and new and event.finite and self.late < MAX_LATE:
            self._examine_late_cuts(event, new)
        if tries >= TRIES or (not tries and len(self.tries) >= MAX_SITES) or not event.finite:
            return
        recording = self.scene.recording()
        if event.is_placeholder and self.ledger.updaters and not recording.every:
            return
        self.tries[key] = tries + 1
        # The next pass will have been recorded from its start.
        if not recording.whole and not tries and self.scene.recorder.functions:
            return
        self.tries[key] = TRIES
        self._examine(recording, event)
        tensors = (weight.tensor() for weight in event.reached)
        if sum(tensor.numel() for tensor in tensors if tensor is not None) > MANY_ENTRIES:
            gc.collect()  # the copies of the weights

    def _examine_early_cuts(self, event: Backward) -> None:
        """What came before its first module was not recorded in the first pass."""
        recording = self.scene.recording()
        early = takewhile(lambda call: not call.is_module, recording.calls)
        if recording.whole and recording.modules and any(call.cuts for call in early):
            self._examine(recording, event)

    def _examine_late_cuts(self, event: Backward, lines: set[Line | None]) -> None:
        """A term may join the loss only after a warm-up."""
        recording = self.scene.recording()
        if recording.whole and any(call.cuts and call.line in lines for call in recording.calls):
            self.late += 1
            self._examine(recording, event)

    def _examine(self, recording: Recording, event: Backward) -> None:
        try:
            if not self.scene.replay:
                raise NotReplayable("replaying is switched off")
            if event.stepped_inside:
                raise NotReplayable("backward() has already changed the weights")
            if autocast_state():
                raise NotReplayable(
                    "backward() is called inside autocast, whose cache would be lost"
                )
            case = examined(recording, event.loss, self.models.names())
        except NotReplayable as error:
            self.scene.note(f"not checked: the forward pass of {event.site}, because {error}")
        else:
            if not recording.whole:
                self.scene.note(
                    f"checked in part only: the forward pass of {event.site}, because some of "
                    "its calls were not seen"
                )
            self.scene.self_contained |= recording.whole and not gathers.gathering_lines(recording)
            for entry in case.entries:
                self._consider(case, entry, event)
            self.critics.consider(case, event)

    def _consider(self, case: Case, entry: Entry, event: Backward) -> None:
        finding, call = entry.finding, entry.call
        if case.first.error and event is not self.scene.failed:
            return
        weights = [self.ledger.weight(case.subject.tensors[i]) for i in bits(entry.affected)]
        # The replay may have left out one of the script's hooks, which mends the graph.
        # A hand-written backward may fill their .grad by itself, as a reversible layer's does.
        mask = entry.affected & (-1 if call and call.custom else case.no_gradient)
        lacking = (case.subject.tensors[i] for i in bits(mask))
        known = [self.ledger.weight(tensor) for tensor in lacking]
        if finding.kind == "detached" and any(
            w.size and w.fresh == 1 and w in event.reached for w in known
        ):
            return
        if finding.kind == "unused" and (lost := lost_result(self.scene, case, entry, weights)):
            self.judge.doubtful.append(CutClaim(*lost, weights, event, "", True))
        if finding.kind in _LEFT_TO_OTHERS:
            return
        asked = intent.asked_for(call) if call else ""
        recording = self.scene.recording()
        blatant = bool(call and intent.is_blatant(case, entry, call, recording))
        site = best(site_of(finding), event.site)
        if (
            finding.kind == "detached"
            and site
            and site.lines[0] in gathers.gathering_lines(recording)
        ):
            if known:
                return  # `Starved` tells of those
            outcome = finding.message.partition(", so ")[2]
            message = f"what this gathers has no graph, so {outcome}"
            finding = replace(finding, message=message, remedy=gathers.REMEDY)
        if (
            call
            and call.switch
            and asked == "no_grad"
            and not (finding.library or call.switch.library)
        ):
            outcome = finding.message.partition(f" since line {call.switch.lineno}")[2]
            cause = f"this switches recording off for {call.label} on {site}"
            finding = replace(finding, message=cause + outcome) if outcome else finding
            site = site_at((call.switch.filename, call.switch.lineno))
        if call and finding.kind in ("detached", "nondifferentiable"):
            self.scene.cuts.setdefault(event.site, []).append((site, known))
        claim = CutClaim(finding, site, weights, event, asked, blatant)
        claim.singled_out = bool(
            call and asked == "no_grad" and intent.is_meant_to_learn(self.ledger, call, weights)
        )
        if call and asked == "detach" and not finding.library:
            tensors = case.subject.tensors
            claim.beyond = [
                self.ledger.weight(tensors[i]) for i in bits(intent.live_beyond(case, call))
            ]
        if call and finding.kind == "dead" and normalises_one_entry(call):
            # The run cannot bear it out, since rounding would pass for a gradient.
            if 2 * len(weights) > len(case.subject.tensors):
                self.judge.confirm(claim, weights)
            else:  # such as a choice among one input, in a model that is written for any number
                self.note(site, finding.message)
        elif call and finding.kind == "dead" and intent.is_weighted_by_zero(call):
            self.note(site, f"{finding.message}. That weight may rise later")
        elif finding.kind in _CUTS and event is not self.scene.failed:
            self.judge.claims += [claim] * (call is not None)
        elif finding.kind == "wrong_backward" and finding.library:
            meant = f"That is in {finding.library}, which may mean it, as for a natural gradient"
            self.note(claim.site, f"{finding.message}. {meant}")
        elif entry.latent and not (finding.surrogate or event.scaled):
            luck = "That does no harm while its result has the weight in the loss that it has now"
            self.note(claim.site, f"{finding.message}. {luck}")
        elif finding.surrogate:
            where = f". That function is in {finding.library}" * bool(finding.library)
            self.note(claim.site, finding.message + where)
        else:
            self.judge.confirm(claim, weights)

    def after_step(self, event: OptimiserStep) -> None:
        self.judge.after_step(event)
        self.critics.after_step(event)

    def finish(self, error: BaseException | None) -> None:
        failed = self.scene.failed
        if failed and isinstance(error, RuntimeError):
            died_there = site_raised(error).lines[:1] == failed.site.lines[:1]
            if died_there and not tell_of_old_graph(self, failed, error):
                self._examine(self.scene.recording(), failed)
        self.judge.finish(error)
