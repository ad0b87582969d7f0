"""Finds a backward pass that trains nothing, since its loss was made anew from plain numbers."""

from gradclinic.watching.record import graph
from gradclinic.watching.record.events import Backward
from gradclinic.watching.record.sites import CallSite, best, site_at
from gradclinic.watching.rules.rule import Rule, Scene

# More than the other rules need for a whole model that is cut off, of which they know more.
TIMES = 12


class Unconnected(Rule):
    kind = "detached"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # The latest such pass, until it is known whether the script read its gradient.
        self.suspect: tuple[Backward, CallSite] | None = None
        self.losses: dict[CallSite, float] = {}
        # The latest loss is its leaves' sum, so that their gradient could tell the script nothing.
        self.shallow = False

    def before_backward(self, event: Backward) -> None:
        event.listen |= event.site in self.losses and self.strikes[event.site] < TIMES
        self.shallow = bool(self.ledger.walk and graph.only_adds_leaves(self.ledger.walk.starts))
        if not self.suspect:
            return
        (item, cut), self.suspect = self.suspect, None
        blamed = any(weight.blamed for weight in list(self.ledger.weights.values()))
        if item.read:
            self.strikes[item.site] = TIMES
        elif item.read is False and self.strike(item.site, TIMES) and not blamed:
            message = (
                f"the loss on {item.site} is made from plain numbers, so its backward pass reaches "
                "no weight, and trains nothing"
            )
            remedy = (
                "compute the loss with torch operations alone: a new tensor with "
                "requires_grad=True only silences the error"
            )
            self.tell(best(cut, item.site), message, remedy)

    def backward(self, event: Backward) -> None:
        if event.updaters or not self.ledger.updaters:
            if self.losses.pop(event.site, None):
                self.strike(event.site, TIMES, False)
            return
        varies = not event.is_placeholder and event.loss != self.losses.get(event.site)
        new = all(w.reached == 1 and w.tensor().numel() == 1 for w in event.reached)
        if event.loss is not None and varies and new and self.shallow:
            self.losses[event.site] = event.loss
            leaves = {id(weight.tensor()) for weight in event.reached}
            calls = self.scene.recording().every
            made = next((call.line for call in calls if call.new_leaf in leaves), None)
            self.suspect = (event, site_at(made))
