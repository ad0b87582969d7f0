"""Says why the gradient dies at a call."""

from dataclasses import dataclass

import torch

from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.checks.causes import Advice, Cause, first_cause
from gradclinic.diagnosis.experiments.dead_ends import DeadEnd
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call
from gradclinic.diagnosis.tracing.tensors import Summary


@dataclass
class _Facts:
    call: Call
    end: DeadEnd
    inputs: list[Summary]
    outputs: list[Summary]
    # The function itself took a derivative through this call.
    differentiated: bool

    @property
    def span(self) -> str:
        return self.inputs[0].span if self.inputs else "values"

    @property
    def zero_input(self) -> str:
        """The first input that is all zeros, in words, or nothing if none is."""
        for value, summary in zip(self.call.inputs, self.inputs, strict=False):
            if summary.zeros == summary.count:
                return f"{value.name}, which is all zeros" if value.name else "all zeros"
        return ""


def explain(case: Case, call: Call, end: DeadEnd) -> Advice:
    derived = (maker for backward in case.tape.backwards for _, maker in backward.derived)
    inputs, outputs = case.summaries(call), case.summaries(call, outputs=True)
    return first_cause(CAUSES, call, _Facts(call, end, inputs, outputs, call in derived))


def is_half(call: Call) -> bool:
    return any(value.dtype == torch.float16 for value in (*call.inputs, *call.outputs))


def compared_with_itself(call: Call) -> Call | None:
    """The call, or the one that made its input, if it takes a tensor's difference from itself."""
    for each in (call, *(value.call for value in call.inputs[:1] if value.call)):
        if each.name in ops.REGRESSIONS and len(each.inputs) == 2 and len(set(each.inputs)) == 1:
            return each
    return None


def _has_one_entry(it: _Facts) -> bool:
    all_ones = it.call.name == "softmax" and bool(it.outputs) and it.outputs[0].low == 1
    return all_ones or it.call.inputs[0].shape[-1:] == (1,)


def _is_saturated(it: _Facts) -> bool:
    """A softmax with no winner shrinks the gradient because its slopes cancel."""
    no_winner = it.call.name == "softmax" and it.outputs and not it.outputs[0].high > 0.999
    return it.end.how == "saturated" and not no_winner


CAUSES: list[Cause[_Facts]] = [
    Cause(
        "the gradient shrinks at every layer, to {it.end.size:.1g} at this {label}",
        "use ReLU-like activations, normalisation or residual connections",
        when=lambda it: it.end.how == "vanished",
    ),
    Cause(
        "{label} is given the same tensor twice",
        "compare it with its target, or with the other view",
        when=lambda it: compared_with_itself(it.call) is it.call,
    ),
    Cause(
        "{label} over a single entry gives a constant",
        "check the dimension; one logit wants a sigmoid",
        ops.SOFTMAXES | ops.NORMS,
        _has_one_entry,
    ),
    Cause(
        "{label} has a single key to attend to, which gets all the weight",
        "check which dimension is the sequence, and the size of the window",
        {"scaled_dot_product_attention"},
        lambda it: it.call.inputs[1].shape[-2:-1] == (1,),
    ),
    Cause(
        "{label} received {it.span}, where it is saturated",
        "scale or normalise its inputs, or work with logits and logarithms",
        when=_is_saturated,
    ),
    Cause(
        "the slopes cancel at {label}: the output does not change with its input",
        "check what is summed or normalised, and along which dimension",
        when=lambda it: it.end.how in ("cancelled", "saturated"),
    ),
    Cause(
        "{label} has no second derivative but 0",
        "use a smooth activation such as tanh",
        when=lambda it: it.differentiated,
    ),
    Cause(
        "{label} received {it.span}, where it is flat",
        "start inside its active range, or use a smooth bound such as softplus or sigmoid",
        ops.CLAMPS,
    ),
    Cause(
        "{label} works on an empty tensor",
        "check the mask or the slice",
        when=lambda it: any(0 in value.shape for value in (*it.call.inputs, *it.call.outputs)),
    ),
    Cause(
        "{label} received {it.zero_input}",
        "start from small random values, and check masks and initial states",
        when=lambda it: it.zero_input and it.call.name not in ops.OVERWRITES,
    ),
    Cause(
        "the value is multiplied by 0",
        "check the weight of this term",
        {"mul"},
        lambda it: 0 in it.call.constants,
    ),
    Cause(
        "on its way back through this line the gradient is too small for float16",
        "scale the loss with GradScaler, or use bfloat16 or float32 here",
        when=lambda it: is_half(it.call),
    ),
    Cause(
        "{label} discards every entry that depends on it",
        "check the mask or index",
        ops.SELECTIONS | ops.OVERWRITES,
    ),
    Cause("{label} received {it.span}, where its slope is 0", "check the values that reach it"),
]
