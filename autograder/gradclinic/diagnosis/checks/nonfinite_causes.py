"""Says why an operation with finite inputs gave inf or NaN, forwards or backwards."""

import torch

from gradclinic.diagnosis.checks.causes import Advice, Cause, first_cause
from gradclinic.diagnosis.tracing import operations as ops
from gradclinic.diagnosis.tracing.tape import Call, ancestors, descendants
from gradclinic.diagnosis.tracing.tensors import Summary, type_name

# Half of the smallest float16.
_HALF_ZERO = 2.0**-25


class _Facts:
    """What a call of the detailed pass received and gave, at the harmful entries if known."""

    def __init__(self, call: Call, by_slope: bool) -> None:
        self.call = call
        self.inputs = [value.summary for value in call.inputs if value.summary]
        outputs = [value.summary for value in call.outputs if value.summary]
        if harm := (by_slope and call.harms_slope) or call.harms_value or call.harms_slope:
            self.inputs, outputs = harm.inputs, [harm.output]
        self.gave_nan = any(summary.nans for summary in outputs)
        self.gave_inf = any(summary.infinities for summary in outputs)
        # The result itself is inf or NaN, and not only its gradient.
        self.forward = self.gave_nan or self.gave_inf
        floats = (value.dtype for value in call.outputs if value.dtype.is_floating_point)
        self.dtype = type_name(next(floats, torch.float32))
        spans = " and ".join(summary.span for summary in self.inputs[:2] if summary.count)
        self.received = f" received {spans} and" if spans else ""
        self.what_is_infinite = "it" if self.forward else "its slope"
        # `1 / x` and `2**x` hand over their tensor first, though it is their second operand.
        self.reflected = call.raw in ("__rdiv__", "__rpow__") or call.name == "reciprocal"

    @property
    def first(self) -> Summary:
        return self.inputs[0]

    @property
    def edge(self) -> float:
        return self.first.high if self.first.high >= 1 else self.first.low

    @property
    def denominator(self) -> Summary:
        return self.inputs[0 if self.reflected else -1]

    @property
    def lost_epsilon(self) -> float:
        """The number that was to keep the denominator from 0, if float16 cannot hold it."""
        given = self.call.inputs[0 if self.reflected else -1]
        guard = given.call if given.dtype == torch.float16 else None
        numbers = guard.constants if guard and guard.name in ops.CLAMPS | {"add"} else ()
        return next((number for number in numbers if 0 < number < _HALF_ZERO), 0.0)

    @property
    def origin_of_zero(self) -> str:
        maker = self.call.inputs[0 if self.reflected else -1].call
        away = maker and maker.line and maker.line != self.call.line and self.denominator.zeros
        return f" (from {maker.label_and_line})" if maker and away else ""


def describe(call: Call, by_slope: bool = False) -> Advice:
    """`by_slope` says that the harm came from the call's own backward, and not from its result."""
    facts = _Facts(call, by_slope)
    message, remedy = first_cause(SINGULARITIES + GENERAL if facts.inputs else GENERAL, call, facts)
    wheres = [user for user in descendants([call]) if user.name == "where"]
    if facts.forward and any(
        where.inputs and all(v.summary and v.summary.finite for v in where.outputs)
        for where in wheres
    ):
        message += "; where drops that value, but its backward pass still runs"
    if wheres:
        remedy += "; a where after it is too late, because 0 times inf is NaN"
    return Advice(message, remedy)


def _follows_a_squashing(call: Call) -> bool:
    passing = ops.RESHAPES | ops.SELECTIONS | ops.SUMS | ops.CLAMPS | {"div"}
    makers = ancestors(call.inputs, lambda earlier: earlier.name not in passing)
    return any(maker.name in ("sigmoid", "softmax", "exp") for maker in makers)


def _negative_base(it: _Facts) -> bool:
    return it.first.low < 0 and not it.reflected


def _divides_by_zero(it: _Facts) -> bool:
    by_tensor = len(it.inputs) > 1 or it.reflected
    return bool(by_tensor and it.denominator.zeros) or 0 in it.call.constants


_INSIDE = "keep its input away from that point: add an epsilon or clamp before the operation"
_SAFE = "make the denominator safe before dividing"
_STRICTLY = "clamp strictly inside (-1, 1) first"
_SPREAD = "use (var + eps).sqrt() with correction=0"
_ZERO = "{label} received 0, where {it.what_is_infinite} is infinite"
_NEGATIVE = "{label} received {it.first.low:.3g}, which is negative"
_ROOTS = {"sqrt", "rsqrt"}
_LOGS = {"log", "log2", "log10"}
_POWERS = {"pow", "float_power"}
_DIVISIONS = {"div", "true_divide", "reciprocal"}
_ON_UNIT_INTERVAL = {"acos", "asin", "atanh", "erfinv"}
_BOUNDED = {"acosh", "log1p", "logit", "lgamma", "gammaln", "digamma", "psi", "ndtri", "entr"}
_SPREADS = {"std", "var", "std_mean", "var_mean", "corrcoef", "cov"}

SINGULARITIES: list[Cause[_Facts]] = [
    Cause(
        "{label} received an empty tensor",
        "handle an empty selection separately",
        when=lambda it: it.first.count == 0,
    ),
    Cause(_NEGATIVE, _INSIDE, _ROOTS | _LOGS, lambda it: it.first.low < 0),
    Cause(_NEGATIVE, _INSIDE, _POWERS, lambda it: _negative_base(it) and it.gave_nan),
    Cause(
        "pow received the negative base {it.first.low:.3g}, whose logarithm the exponent's "
        "gradient needs",
        "take the power of the absolute value, and restore the sign afterwards",
        _POWERS,
        lambda it: _negative_base(it) and not it.forward and not it.first.zeros,
    ),
    Cause(
        _ZERO,
        f"use log_softmax or logsigmoid, or {_INSIDE}",
        _LOGS,
        lambda it: it.first.zeros and _follows_a_squashing(it.call),
    ),
    Cause(_ZERO, _INSIDE, _ROOTS | _POWERS | _LOGS, lambda it: it.first.zeros and not it.reflected),
    Cause(
        "{label} takes the logarithm of 0",
        _INSIDE,
        {"xlogy"},
        lambda it: it.inputs[-1].zeros,
    ),
    Cause(
        "this divides by 0{it.origin_of_zero}: the epsilon of {it.lost_epsilon:g} is 0 in float16",
        "do this step in float32, or use an epsilon of 1e-4 or more",
        _DIVISIONS,
        lambda it: _divides_by_zero(it) and it.lost_epsilon,
    ),
    Cause("this divides by 0{it.origin_of_zero}", _SAFE, _DIVISIONS, _divides_by_zero),
    Cause(
        "the denominator is {it.denominator.smallest:.3g}, and the slope overflows",
        _SAFE,
        _DIVISIONS,
        lambda it: not it.forward,
    ),
    Cause(
        "{label} received {it.edge:.9g}, where its slope is infinite",
        _STRICTLY,
        _ON_UNIT_INTERVAL,
        lambda it: abs(it.edge) == 1,
    ),
    Cause(
        "{label} received {it.edge:.9g}, which is outside [-1, 1]",
        _STRICTLY,
        _ON_UNIT_INTERVAL,
        lambda it: abs(it.edge) > 1,
    ),
    Cause(
        "{label} received {it.first.span}, where {it.what_is_infinite} is infinite",
        _INSIDE,
        _BOUNDED,
        lambda it: not it.gave_nan,
    ),
    Cause("{label} received {it.first.span}, at or past the edge of its domain", _INSIDE, _BOUNDED),
    Cause(
        "{label} received the point (0, 0), where it has no slope",
        _INSIDE,
        {"hypot", "atan2", "angle"},
        lambda it: it.first.zeros,
    ),
    Cause(
        "{label} received one value, which has no spread", _SPREAD, _SPREADS, lambda it: it.forward
    ),
    Cause("{label} received equal values, which have no spread", _SPREAD, _SPREADS),
    Cause(
        "{label} received a matrix with repeated or zero values in its spectrum, where the "
        "vectors have no derivative",
        "use only the values, or add a small jitter that separates them",
        {"svd", "eigh", "eig", "pinv", "pinverse", "svd_lowrank", "pca_lowrank", "qr"},
        lambda it: not it.forward,
    ),
    Cause(
        "{label} received a singular matrix, or one outside its domain",
        "add eps * I first",
        {"det", "logdet", "slogdet", "inv", "inverse", "solve", "cholesky"},
    ),
    Cause(
        "{label} has a row or a batch in which every entry is masked or ignored",
        "leave at least one entry in, or skip that row",
        ops.SOFTMAXES | {"nll_loss"},
        lambda it: it.gave_nan,
    ),
    Cause(
        "ctc_loss received a target too long for its input", "pass zero_infinity=True", {"ctc_loss"}
    ),
]
GENERAL: list[Cause[_Facts]] = [
    Cause(
        "{label}{it.received} overflowed float16",
        "do this step in float32, or scale down before multiplying",
        when=lambda it: it.gave_inf and it.dtype == "float16",
    ),
    Cause(
        "{label}{it.received} overflowed {it.dtype}",
        "work in logarithms, or bound the input first",
        when=lambda it: it.gave_inf,
    ),
    Cause(
        "{label}{it.received} gave NaN",
        "keep its inputs inside its domain",
        when=lambda it: it.gave_nan,
    ),
    Cause(
        "{label}{it.received} its gradient is not finite there in float16",
        _INSIDE,
        when=lambda it: it.dtype == "float16",
    ),
    Cause("{label}{it.received} its gradient is not finite there", _INSIDE),
]
