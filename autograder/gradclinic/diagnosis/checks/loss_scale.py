"""Lowers a GradScaler's scale after an overflow, as the scaler itself would, before any check."""

from dataclasses import replace

from gradclinic.diagnosis.checks.case import Case

BACKOFF = 1 / 8


def without_overflow(case: Case) -> Case:
    """The case at a scale that leaves the gradient finite, or else at 1, where none overflows."""
    scaling = next((call for call in case.tape.loss_scalings if call in case.contributing), None)
    if scaling is None or not case.nonfinite:
        return case
    scale = max((summary.high for summary in case.summaries(scaling)[1:]), default=1.0)
    backoff, lower = 1.0, case
    while scale * backoff > 1:
        backoff = max(backoff * BACKOFF, 1 / scale)
        lower = replace(case, first=case.subject.forward(trace=True), backoff=backoff)
        if not (lower.first.error or lower.flow.error or lower.nonfinite):
            lower.note(
                f"the gradient overflows at GradScaler's scale of {scale:,.0f}, so it skips "
                f"this step and lowers the scale. It was examined at {scale * backoff:,.0f}"
            )
            return lower
    return case if lower.first.error or lower.flow.error else lower
