"""Sorts torch's operations into families, and gives each the name that messages use.

A family holds plain names, as `plain` makes them, unless it says that they are raw.
"""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The raw names of calls that the tracer makes up, for what no single torch call does.
OLD_ALIAS = "a detached alias"
SAME_MEMORY = "a new tensor on the same memory"
CHANGED_MEMORY = "alias"
NUMPY_WRITE = "a write through NumPy"
UNTRACED = "untraced code"
CHECKPOINT = "checkpoint"
# The raw name of the `autograd.Function` with which torch runs a module's backward hooks.
MODULE_HOOK = "BackwardHookFunction"

# Raw names: questions about a tensor that are not worth tracing, and calls of the backward pass.
METADATA = _names("shape size dim ndim dtype device numel __len__")
BACKWARDS = _names("backward grad")

# Whose numbers they read. Of their other tensor arguments they use the shape, type or soundness.
READS_NONE = _names(
    """zeros_like ones_like empty_like rand_like randn_like randint_like new_zeros new_ones
    new_empty new_empty_strided isnan isinf isfinite isposinf isneginf"""
)
READS_ALL_BUT_FIRST = _names("new new_tensor new_full full_like")
READS_ONLY_FIRST = _names("type_as view_as expand_as reshape_as to")

# Their results can be floating point and may have a grad_fn, but its slope is zero.
ROUNDINGS = _names("round floor ceil trunc")
STEPS = ROUNDINGS | _names(
    """fix sign sgn heaviside floor_divide floordiv bernoulli poisson binomial histc histogram
    bincount gt ge lt le eq ne"""
)
COMPARISONS = _names(
    "gt ge lt le eq ne greater greater_equal less less_equal not_equal isclose bool equal allclose"
)
CASTS = _names("long int short byte char to type")
DISCRETE_SAMPLES = _names("multinomial bernoulli poisson")
# A continuous sample that has a grad_fn, which gives zeros.
NOT_REPARAMETERISED = _names("normal")
# These can decide which module a row goes to.
CHOICES = _names("topk argmax max nonzero unique")

# These hand a tensor to Python: as numbers, as raw memory, or as something to branch on.
SCALAR_EXITS = _names("item float complex")
EXITS = SCALAR_EXITS | _names("tolist numpy array dlpack")
RAW_EXITS = _names("untyped_storage storage data_ptr reduce_ex")
DECISIONS = _names("int index bool equal allclose is_nonzero contains")
ALL_EXITS = EXITS | RAW_EXITS | DECISIONS
SHARE_WITH_NUMPY = _names("numpy array")

DETACHES = _names("detach data")
LITERALS = _names("tensor as_tensor new_tensor")
NOISE = _names("randn randn_like normal")
UNINITIALISED = _names("empty empty_like new_empty")
COPIES = _names("copy set_data")
ASSIGNMENTS = COPIES | _names("setitem")
SCATTERS = _names("setitem index_put index_copy scatter put")
OVERWRITES = _names("setitem masked_fill index_put index_fill scatter fill zero copy")
SELECTIONS = _names("getitem narrow select index_select gather chunk split unbind mul where")
RESHAPES = _names(
    """view reshape squeeze unsqueeze flatten unflatten expand repeat permute transpose t T mT
    contiguous clone to float double half bfloat16 type type_as cpu cuda alias requires_grad
    cat concat concatenate stack hstack vstack"""
)

REARRANGEMENTS = RESHAPES | _names("getitem expand_as view_as long narrow detach")
SUMS = _names("add sub")
SCALINGS = _names("mul div true_divide neg sum mean")
WEIGHTINGS = _names("mul matmul dot")
REGRESSIONS = _names("sub mse_loss smooth_l1_loss huber_loss l1_loss")
DIVERGENCES = _names(
    "kl_div cross_entropy binary_cross_entropy binary_cross_entropy_with_logits cosine_similarity"
)
EMBEDDINGS = _names("embedding embedding_bag")
LAYERS = _names(
    """linear bilinear addmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d batch_norm layer_norm group_norm instance_norm"""
)
RECURRENCES = _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
PRODUCTS = LAYERS | _names("mul matmul mm bmm einsum")
LOGSUMEXPS = _names("logsumexp logaddexp logcumsumexp")
SOFTMAXES = _names(
    """softmax log_softmax logsumexp cross_entropy gumbel_softmax scaled_dot_product_attention
    multi_head_attention_forward"""
)
NORMS = _names(
    "layer_norm batch_norm group_norm instance_norm rms_norm normalize softmax cosine_similarity"
)

# They work entry by entry, and some finite entries give inf or NaN, as the value or as the slope.
SINGULAR = _names(
    """sqrt rsqrt log log2 log10 log1p logit pow float_power square div true_divide reciprocal acos
    asin atanh acosh erfinv ndtri lgamma gammaln digamma psi mvlgamma hypot atan2 xlogy xlog1py
    angle entr exp exp2 expm1 sinh cosh tan i0 i1 erfcx fmod remainder mod"""
)

# Flat over a whole range of inputs.
EXTREMES = _names("maximum minimum max min")
RANKINGS = EXTREMES | _names("amax amin sort msort topk kthvalue median quantile cummax cummin")
CLAMPS = EXTREMES | _names(
    """relu relu6 clamp clamp_min clamp_max hardtanh hardsigmoid hardswish threshold hardshrink
    softshrink"""
)
# Never quite flat, but as good as flat far from the origin: on both sides, or on one.
SATURATING = _names("sigmoid tanh softmax softmin erf softsign gumbel_softmax rnn_tanh_cell")
DECAYING = _names("exp softplus elu gelu silu mish prod cumprod")
_KINKS = CLAMPS | _names(
    "abs leaky_relu prelu rrelu l1_loss where sort topk amax amin median grid_sample"
)
_SWITCHES = EXTREMES | _names("sign sgn abs clamp clamp_min clamp_max heaviside norm vector_norm")

_SYNONYMS = {
    "rdiv": "div",
    "truediv": "div",
    "rtruediv": "div",
    "itruediv": "div",
    "idiv": "div",
    "rpow": "pow",
    "ipow": "pow",
    "rsub": "sub",
    "rfloordiv": "floordiv",
    "ifloordiv": "floordiv",
    "rmatmul": "matmul",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
    "arctan2": "atan2",
    "clip": "clamp",
    "expit": "sigmoid",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
}
_SPELLINGS = {
    "getitem": "indexing",
    "setitem": "an assignment by index",
    "data": ".data",
    "set_data": "an assignment to .data",
    "get_grad": ".grad",
    "grad": "autograd.grad",
    "item": ".item()",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "array": "a conversion to NumPy",
    "detach": ".detach()",
    "tensor": "torch.tensor",
    "deepcopy": "copy.deepcopy",
    "floordiv": "//",
    "requires_grad": "switching off requires_grad",
}


def is_switch(name: str) -> bool:
    """Whether people build a special case from it, such as the value of a formula at 0."""
    return name in COMPARISONS | _SWITCHES


def has_kinks(name: str) -> bool:
    """Whether the operation's slope jumps at some inputs."""
    return name in _KINKS or "pool" in name


def raw_name(function: Any) -> str:
    """Torch's name for what a function mode is handed. A property goes by its attribute."""
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "property")
        if attribute == "grad" or (name, attribute) == ("__set__", "data"):
            return f"{name.strip('_')}_{attribute}"
        return attribute
    return name.partition(".")[0]


def plain(raw: str) -> str:
    """One name for `mul`, `mul_` and `__mul__`."""
    name = raw.strip("_").removeprefix("linalg_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


def spelled(raw: str) -> str:
    """The operation as a message calls it."""
    name = plain(raw)
    if raw in ("__float__", "__int__", "__bool__"):
        return f"{name}()"
    in_place = raw.endswith("_") and not raw.endswith("__")
    return _SPELLINGS.get(name, name + "_" * in_place)
