import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from diagnosis.bugs import function, given, leaf


def incoming_gradient_forgotten(fixed):
    """pytorch/pytorch#4355"""

    def backward(grad, x):
        slope = (1 + x.clamp(max=0) ** 2).rsqrt() ** 3
        return grad * slope if fixed else slope  # culprit

    return function(lambda x: x * (1 + x.clamp(max=0) ** 2).rsqrt(), backward), (leaf(6),)


def one_gradient_too_many(fixed):
    """QwenLM/FlashQLA#10"""

    def backward(grad, x):
        return (2 * grad,) if fixed else (2 * grad, grad)  # culprit

    return function(lambda x: 2 * x, backward), (leaf(3),)


def wavelet_filter_not_reversed(fixed):
    """KeKsBoTer/torch-dwt#2"""
    taps = torch.tensor([[[0.5, 0.8, -0.2]]])

    def backward(grad, x):
        return F.conv1d(grad, taps.flip(2) if fixed else taps, padding=2)  # culprit

    return function(lambda x: F.conv1d(x, taps), backward), (leaf(1, 1, 8),)


def dice_with_the_wrong_sign(fixed):
    """faustomilletari/VNet#32"""

    def backward(grad, p, t):
        slope = (t * (p + t).sum() - (p * t).sum()) / (p + t).sum() ** 2
        return grad * (-slope if fixed else slope), None  # culprit

    dice = function(lambda p, t: 1 - (p * t).sum() / (p + t).sum(), backward)
    return dice, (torch.rand(6, requires_grad=True), torch.rand(6).round())


def intermediate_saved_under_a_penalty(fixed):
    """pytorch/pytorch#104040"""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            x, cosine = ctx.saved_tensors
            return grad * (x.cos() if fixed else cosine)  # culprit

    def loss(x, w):
        (slope,) = torch.autograd.grad(Sine.apply(x * w).sum(), x, create_graph=True)
        return slope.square().sum()

    return loss, (leaf(3), leaf(3))


def once_differentiable_under_a_penalty(fixed):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        @((lambda f: f) if fixed else once_differentiable)
        def backward(ctx, grad):
            return 3 * grad * ctx.saved_tensors[0] ** 2  # culprit

    def loss(x, w):
        (slope,) = torch.autograd.grad((Cube.apply(x * w) * w).sum(), x, create_graph=True)
        return slope.square().sum()

    return loss, (leaf(3), leaf(3))


def softmax_diagonal_only(fixed):
    def backward(grad, x):
        p = x.softmax(-1)
        return p * (grad - (grad * p).sum(-1, True)) if fixed else grad * p * (1 - p)  # culprit

    return function(lambda x: x.softmax(-1), backward), (leaf(2, 4),)


def mean_over_ignored_tokens(fixed):
    def backward(grad, x, keep):
        return grad * keep / (keep.sum() if fixed else len(x)), None  # culprit

    mean = function(lambda x, keep: (x * keep).sum() / keep.sum(), backward)
    return mean, (leaf(4), torch.tensor([1.0, 1, 0, 1]))


def transpose_missing_on_a_square(fixed):
    def backward(grad, x, w):
        return grad @ (w.T if fixed else w), x.T @ grad  # culprit

    return function(torch.mm, backward), (leaf(2, 3), leaf(3, 3))


def gradients_swapped(fixed):
    def backward(grad, a, b):
        return (grad * b, grad * a) if fixed else (grad * a, grad * b)  # culprit

    return function(torch.mul, backward), (leaf(3), leaf(3))


def gain_of_one_hides_a_missing_factor(fixed):
    def backward(grad, x, gain):
        return grad * (gain if fixed else 1), (grad * x).sum(0)  # culprit

    return function(torch.mul, backward), (leaf(2, 3), torch.ones(3, requires_grad=True))


def every_tie_gets_the_whole_gradient(fixed):
    def backward(grad, x):
        winners = (x == x.max()).to(x.dtype)
        return grad * winners / (winners.sum() if fixed else 1)  # culprit

    return function(torch.max, backward), (given([2.0, 0.5, 2.0]),)


def tail_of_the_last_block_skipped(fixed):
    def backward(grad, x):
        out, end = torch.zeros_like(x), len(x) if fixed else len(x) // 32 * 32
        out[:end] = grad[:end] * x[:end].cos()  # culprit
        return out

    return function(torch.sin, backward), (leaf(130),)


def conjugate_forgotten(fixed):
    def backward(grad, z):
        return 2 * grad * (z.conj() if fixed else z)  # culprit

    return function(lambda z: z * z, backward), (leaf(3, dtype=torch.complex64),)


def summed_in_bfloat16(fixed):
    def backward(grad, x, bias):
        total = torch.zeros_like(bias, dtype=torch.float64 if fixed else bias.dtype)
        for row in ((grad * x).to(total.dtype) + 40).split(1):
            total += row[0]
        return None, (total - 40 * len(x)).to(bias.dtype)  # culprit

    x = torch.randn(200, 2, dtype=torch.bfloat16)
    return function(torch.mul, backward), (x, leaf(2, dtype=torch.bfloat16))


def dropout_mask_drawn_again(fixed):
    class Drop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.keep = torch.rand_like(x) > 0.5
            return 2 * x * ctx.keep

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * (ctx.keep if fixed else torch.rand_like(grad) > 0.5)  # culprit

    return Drop.apply, (leaf(20),)


def state_kept_on_the_class(fixed):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = Exp.y = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.y if fixed else Exp.y)  # culprit

    return (lambda x: Exp.apply(x) + Exp.apply(-x)), (leaf(3),)


def second_output_ignored(fixed):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin(), x.logsumexp(0)

        @staticmethod
        def backward(ctx, first, second):
            (x,) = ctx.saved_tensors
            return first * x.cos() + (second * x.softmax(0) if fixed else 0)  # culprit

    return Both.apply, (leaf(4),)


def scattered_into_empty_memory(fixed):
    def backward(grad, x):
        # What `empty_like` might hold. The real one can hold zeros or NaN, which differ in kind.
        out = torch.zeros_like(x) if fixed else torch.full_like(x, 0.37)
        out[::2] = grad
        return out  # culprit

    return function(lambda x: x[::2].clone(), backward), (leaf(6),)


def checkpoint_redraws_its_dropout(fixed):
    def model(x):
        options = {"use_reentrant": True, "preserve_rng_state": fixed}
        return checkpoint(lambda h: F.dropout(h.sin()), x, **options)  # culprit

    return model, (leaf(20),)


def checkpoint_reads_the_loop_variable(fixed):
    def model(x):
        for k in (1.0, 2.0):
            step = (lambda h, k=k: (k * h).sin()) if fixed else (lambda h: (k * h).sin())  # noqa: B023
            x = checkpoint(step, x, use_reentrant=False)  # culprit
        return x

    return model, (leaf(5),)


def hook_returns_its_log_value(fixed):
    def model(x):
        h = x.tanh()
        h.register_hook(lambda grad: None if fixed else grad.abs())  # culprit
        return h

    return model, (leaf(5),)


def registered_operator_misses_a_factor(fixed):
    @torch.library.custom_op(f"gradclinic_tests::triple_{fixed}", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def backward(ctx, grad):
        return grad * (3 if fixed else 1)  # culprit

    triple.register_autograd(backward)
    return (lambda x: triple(x).sin()), (leaf(4),)


def reversal_scaled_twice(fixed):
    def backward(grad, x):
        return grad * (0.5 if fixed else 0.25)  # culprit

    return function(lambda x: 0.5 * x, backward), (leaf(4),)


def bias_averaged_over_the_batch(fixed):
    def backward(grad, x, bias):
        return grad, grad.sum(0) if fixed else grad.mean(0)  # culprit

    return function(torch.add, backward), (leaf(3, 2), leaf(2))


def permutation_not_inverted(fixed):
    order = torch.tensor([1, 2, 0, 3])

    def backward(grad, x):
        return grad[order.argsort() if fixed else order]  # culprit

    return function(lambda x: x[order], backward), (leaf(4),)


def epsilon_left_out_of_the_backward(fixed):
    def backward(grad, x):
        return grad * x / (x.square().sum() + (1e-5 if fixed else 0)).sqrt()  # culprit

    norm = function(lambda x: (x.square().sum() + 1e-5).sqrt(), backward)
    return norm, (given([0.01, -0.02]),)


def exact_slope_for_an_approximate_gelu(fixed):
    def backward(grad, x):
        s = (1.702 * x).sigmoid()
        exact = (1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / 2.50663
        return grad * (s + 1.702 * x * s * (1 - s) if fixed else exact)  # culprit

    return function(lambda x: x * (1.702 * x).sigmoid(), backward), (leaf(12),)


def loss_scale_ignored(fixed):
    def backward(grad, x):
        return 2 * x * (grad if fixed else 1)  # culprit

    return function(lambda x: x.square().sum(), backward), (leaf(4),)


def mask_of_a_clamp_forgotten(fixed):
    def backward(grad, x):
        return grad * (x.abs() < 1 if fixed else 1)  # culprit

    return function(lambda x: x.clamp(-1, 1), backward), (given([-2.0, 0.3, 1.5, -0.4]),)


def duplicates_assigned_by_index(fixed):
    def model(values):
        index = torch.tensor([0, 1, 1] if not fixed else [0, 1, 2])
        return torch.zeros(3).index_put((index,), values)  # culprit

    return model, (leaf(3),)


def module_hook_scales_its_gradient(fixed):
    def hook(module, grad_input, grad_output):  # culprit
        return None if fixed else (grad_input[0] * 0,)

    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    net[1].register_full_backward_hook(hook)
    return net, (torch.randn(4, 3),)


def ctc_on_raw_scores(fixed):
    """pytorch/pytorch#52241"""
    head, text = nn.Linear(3, 4), torch.tensor([[1, 2], [3, 3]])

    def loss(frames):
        scores = head(frames).log_softmax(-1) if fixed else head(frames)
        return torch.nn.functional.ctc_loss(scores, text, (6, 6), (2, 2))  # culprit

    return loss, (torch.randn(6, 2, 3),)


def small_angle_branch_has_no_slope(fixed):
    def turn(axis, points):
        square = axis.square().sum(1, True)
        large = square > 1e-6
        angle = torch.where(large, square, 1).sqrt()
        turned = points * angle.cos() + torch.linalg.cross(axis / angle, points) * angle.sin()
        near = points + torch.linalg.cross(axis, points) if fixed else points
        return torch.where(large, turned, near)  # culprit

    return turn, (given([[0.3, -1.0, 0.5], [0.0, 0.0, 0.0]]), torch.randn(2, 3))


def special_value_assigned_by_mask(fixed):
    def ratio(x):
        out, away = (x + 1) / 2 if fixed else torch.ones_like(x), x != 1
        out[away] = torch.expm1(x[away] - 1) / (x[away] - 1)  # culprit
        return out.sum()

    return ratio, (given([1.0, 0.3, -2.0]),)


def special_case_in_python(fixed):
    def ratio(x, scale):
        if x.abs() < 1e-6:  # culprit
            return scale * (1 + x / 2 * fixed) + x
        return scale * torch.expm1(x) / x + x

    return ratio, (given(0.0), given(2.0))


def kinks_that_cancel_in_a_signed_logarithm(fixed):
    def squash(x):
        side = torch.where(x < 0, -1.0, 1.0) if fixed else x.sign()
        return side * torch.log1p(side * x)  # culprit

    return squash, (given([0.0, 1.0, -2.0]),)


def one_special_entry_among_ten_thousand(fixed):
    def loss(x):
        return torch.where(x == 0, x * fixed, x.sin()).exp().mean()  # culprit

    x = torch.randn(100, 100)
    x[17, 3] = 0
    return loss, (x.requires_grad_(),)


def eigenvalues_of_a_lopsided_matrix(fixed):
    def largest(a):
        return torch.linalg.eigvalsh((a + a.T) / 2 if fixed else a)[-1]  # culprit

    return largest, (leaf(4, 4),)


def recomputation_with_weights_as_inputs_redraws_its_dropout(fixed):
    block = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0 if fixed else 0.5), nn.Linear(8, 4))

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            ctx.x = x
            return block(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return None, *torch.autograd.grad(block(ctx.x), [*block.parameters()], grad)

    return (lambda x: Again.apply(x, *block.parameters())), (torch.randn(5, 4),)


def mistake_is_on_the_line_before_the_return(fixed):
    def backward(grad, x, w):
        for_x = grad @ w.T
        for_w = x.T @ grad if fixed else grad.T @ x  # culprit
        return for_x, for_w.contiguous()

    return function(torch.mm, backward), (leaf(4, 3), leaf(3, 3))


def right_gradients_in_the_wrong_order(fixed):
    def backward(grad, a, b):
        for_a = grad * b
        for_b = grad * a
        return (for_a, for_b) if fixed else (for_b, for_a)  # culprit

    return function(torch.mul, backward), (leaf(4), leaf(4))


def gradient_is_passed_on_unchanged(fixed):
    def backward(grad, x):
        return 3 * grad if fixed else grad  # culprit

    return function(lambda x: 3 * x, backward), (leaf(4),)


def ctc_scores_are_normalised_over_the_batch(fixed):
    layer, labels = nn.Linear(4, 6), torch.tensor([[1, 2], [3, 4], [5, 1]])

    def loss(x):
        scores = layer(x).log_softmax(2 if fixed else 1)
        return nn.functional.ctc_loss(scores, labels, [9, 8, 7], [2, 2, 2])  # culprit

    return loss, (torch.randn(9, 3, 4),)


def ctc_of_raw_scores_under_autocast(fixed):
    layer, labels = nn.Linear(4, 6), torch.tensor([[1, 2], [3, 4]])

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            scores = layer(x).float()
        scores = scores.log_softmax(-1) if fixed else scores
        return nn.functional.ctc_loss(scores, labels, [9, 8], [2, 2])  # culprit

    return loss, (torch.randn(9, 2, 4),)


def signed_logarithm_at_two_zeros_whose_errors_cancel(fixed):
    def loss(x):
        squashed = x.asinh() if fixed else x.sign() * x.abs().log1p()  # culprit
        return (squashed - torch.tensor([1.0, 0, 0, 1, 0])).square().sum()

    return loss, (torch.tensor([0.0, 1, -2, 0, 0.5], requires_grad=True),)
