"""Says so if the run trains in a way that the record cannot follow, lest a tick claim too much."""

from gradclinic.watching.record.events import Backward
from gradclinic.watching.rules.rule import Rule


class Unfollowed(Rule):
    def backward(self, event: Backward) -> None:
        if event.stepped_inside and self.strike("inside", 1):
            self.scene.note(
                f"not checked: the steps that are taken inside the backward pass on {event.site}, "
                "and the gradients that they use"
            )

    def finish(self, error: BaseException | None) -> None:
        if self.ledger.step and not self.ledger.passes and not self.scene.told:
            self.scene.note(
                "not checked: how the gradients are computed and cleared, because the script "
                "fills .grad without backward()"
            )
        elif self.ledger.passes and not self.ledger.step and not error:
            self.scene.note("not checked: the update, because no optimiser has stepped")
