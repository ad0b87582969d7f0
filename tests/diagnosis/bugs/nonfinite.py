import torch
import torch.nn.functional as F

from diagnosis.bugs import given, leaf


def focal_weight_at_certainty(fixed):
    """kornia/kornia#918"""

    def loss(logits):
        p = logits.sigmoid()
        weight = (1 - p + (1e-6 if fixed else 0)).pow(0.5)  # culprit
        return -(weight * F.logsigmoid(logits)).mean()

    return loss, (given([100.0, 0.3, -1.0]),)


def epsilon_outside_the_root(fixed):
    """mpariente/pytorch_stoi#14"""

    def bands(x):
        power = x.square().sum(1)
        return (power + 1e-8).sqrt() if fixed else power.sqrt() + 1e-8  # culprit

    return bands, (given([[0.0, 0.0], [1.0, 2.0]]),)


def guided_filter_without_epsilon(fixed):
    """wuhuikai/DeepGuidedFilter#7"""

    def gain(guide, source):
        centred = guide - guide.mean(1, True)
        variance = centred.square().mean(1)
        return (centred * source).mean(1) / (variance + (1e-2 if fixed else 0))  # culprit

    return gain, (given([[1.0, 1.0], [0.0, 2.0]]), leaf(2, 2))


def generalised_mean_of_zeros(fixed):
    """leftthomas/CGD#12"""

    def pool(x):
        cubes = (x.clamp(min=1e-3) if fixed else x).pow(3).mean(1)
        return cubes.pow(1 / 3)  # culprit

    return pool, (given([[0.0, 0.0], [1.0, 2.0]]),)


def axis_angle_at_the_identity(fixed):
    """kornia/kornia#3949"""

    def half_sine(v):
        squared = v.square().sum(1, True)
        angle = (torch.where(squared > 0, squared, 1) if fixed else squared).sqrt()
        return v * torch.where(squared > 0, (angle / 2).sin() / angle, 0.5)  # culprit

    return half_sine, (given([[0.0, 0.0, 0.0], [0.1, 0.2, 0.3]]),)


def quaternion_log_at_the_identity(fixed):
    """kornia/kornia#4007"""

    def log(q):
        scalar = q[:, :1] * (1 - 1e-4 if fixed else 1)
        return q[:, 1:] * scalar.acos()  # culprit

    return log, (given([[1.0, 0, 0, 0], [0.5, 0.5, 0.5, 0.5]]),)


def trace_of_a_half_turn(fixed):
    """kornia/kornia#1653"""

    def scalar(r):
        root = torch.sqrt(r.trace() + 1 + (1e-2 if fixed else 0))  # culprit
        return root * 2

    return scalar, (torch.diag(torch.tensor([1.0, -1, -1])).requires_grad_(),)


def projection_of_a_rotation(fixed):
    """hassony2/manopth#32"""

    def project(m):
        m = m + torch.diag(torch.tensor([0.0, 0.1, 0.2])) if fixed else m
        u, _, vh = torch.linalg.svd(m)  # culprit
        return u @ vh

    return project, (torch.eye(3, requires_grad=True),)


def epsilon_lost_in_half(fixed):
    """NVIDIA/apex#240"""

    def unit(x):
        return x / (x.abs().sum(1, True) + (1e-2 if fixed else 1e-8))  # culprit

    return unit, (given([[0.0, 0.0], [1.0, 2.0]], torch.float16),)


def row_with_every_key_masked(fixed):
    def attend(scores, padding):
        scores = scores.masked_fill(padding, -1e9 if fixed else -torch.inf)  # culprit
        return scores.softmax(-1)

    return attend, (leaf(2, 3), torch.tensor([[False, False, True], [True, True, True]]))


def entropy_of_masked_actions(fixed):
    def entropy(logits, illegal):
        logs = logits.masked_fill(illegal, -torch.inf).log_softmax(-1)
        safe = logs.masked_fill(illegal, 0) if fixed else logs
        return -(logs.exp() * safe).sum()  # culprit

    return entropy, (leaf(2, 3), torch.tensor([False, False, True]))


def temperature_after_the_mask(fixed):
    def attend(scores, scale):
        future = torch.ones(3, 3).triu(1).bool()
        if fixed:
            return (scores * scale).masked_fill(future, -torch.inf).softmax(-1)
        scores = scores.masked_fill(future, -torch.inf)
        return (scores * scale).softmax(-1)  # culprit

    return attend, (leaf(3, 3), given(2.0))


def missing_targets_masked_afterwards(fixed):
    def loss(prediction, target):
        known = ~target.isnan()
        errors = (prediction - (target.nan_to_num() if fixed else target)) ** 2  # culprit
        return errors[known].mean()

    return loss, (leaf(3), torch.tensor([1.0, torch.nan, 0.5]))


def log_of_a_softmax(fixed):
    def loss(logits):
        p = logits.softmax(-1)
        logs = logits.log_softmax(-1) if fixed else p.log()  # culprit
        return -logs[:, 0].mean()

    return loss, (given([[0.0, 200.0], [1.0, 0.5]]),)


def contrastive_exponent_overflows(fixed):
    def loss(similarity):
        if fixed:
            return (similarity / 0.01).logsumexp(1).mean()
        weights = torch.exp(similarity / 0.01)  # culprit
        total = weights.sum(1)
        return total.log().mean()

    return loss, (given([[1.0, 0.99], [0.2, 0.21]]),)


def spread_of_one_sample(fixed):
    def advantage(r):
        spread = (r.var(correction=0) + 1).sqrt() if fixed else r.std()  # culprit
        return r / (spread + 1e-8)

    return advantage, (leaf(1),)


def mean_of_no_positives(fixed):
    def loss(errors, positive):
        chosen = errors[positive]
        term = chosen.sum() / max(len(chosen), 1) if fixed else chosen.mean()  # culprit
        return errors.square().mean() + term

    return loss, (leaf(4), torch.zeros(4, dtype=torch.bool))


def degree_of_an_isolated_node(fixed):
    def normalise(weights, edges):
        degree = (weights.exp() * edges).sum(1)
        scale = (degree + int(fixed)).pow(-0.5)  # culprit
        return torch.where(scale.isinf(), 0, scale)

    return normalise, (leaf(2, 2), torch.tensor([[1.0, 1.0], [0.0, 0.0]]))


def gamma_of_a_dark_pixel(fixed):
    def encode(x):
        bright = (x.clamp(min=0.003) if fixed else x) ** (1 / 2.4)  # culprit
        return torch.where(x > 0.003, 1.055 * bright - 0.055, 12.92 * x)

    return encode, (given([0.0, 0.001, 0.5]),)


def sigmoid_written_out(fixed):
    def squash(x):
        if fixed:
            return x.sigmoid()
        e = torch.exp(-x)  # culprit
        return 1 / (1 + e)

    return squash, (given([-100.0, 0.5]),)


def constant_feature_standardised(fixed):
    def model(x, w):
        x = (x - x.mean(0)) / (x.std(0) + (1e-3 if fixed else 0))  # culprit
        return (x @ w).tanh()

    return model, (torch.tensor([[1.0, 2.0], [1.0, 3.0], [1.0, 5.0]]), leaf(2, 2))


def every_label_ignored(fixed):
    def loss(logits, labels):
        how = "sum" if fixed else "mean"
        first = F.cross_entropy(logits, labels, reduction=how)  # culprit
        return first + logits.square().mean()

    return loss, (leaf(2, 3), torch.full((2,), -100))


def backward_divides_by_the_length(fixed):
    class Length(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.norm(dim=1, keepdim=True)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            length = x.norm(dim=1, keepdim=True)
            unit = x / (length.clamp(min=1e-12) if fixed else length)  # culprit
            return grad * unit

    return Length.apply, (given([[0.0, 0.0], [1.0, 2.0]]),)


def squares_overflow_in_half(fixed):
    def rms_norm(x):
        x = x.float() if fixed else x
        power = x.pow(2).mean(-1, keepdim=True)  # culprit
        return x * power.rsqrt()

    return rms_norm, (given([[40000.0, -20.0], [1.0, 2.0]], torch.float16),)


def second_derivative_of_a_power(fixed):
    def loss(x, w):
        energy = ((x * w).abs() + (0.1 if fixed else 0)).pow(1.5)  # culprit
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return force.square().sum()

    return loss, (given([0.0, 1.0]), given([0.5, 2.0]))


def forces_between_an_atom_and_itself(fixed):
    def loss(x):
        distance = ((x[:, None] - x).square().sum(-1) + int(fixed)).sqrt()  # culprit
        (force,) = torch.autograd.grad(distance.exp().sum(), x, create_graph=True)
        return force.square().mean()

    return loss, (leaf(3, 2),)


def phase_of_a_silent_bin(fixed):
    def phase(re, im):
        return torch.atan(im / (re + 2 * int(fixed)))  # culprit

    return phase, (given([0.0, 1.0]), given([1.0, 2.0]))


def variance_below_zero(fixed):
    def spread(x):
        variance = (x * x).mean() - x.mean() ** 2 - 1e-3
        return (variance.abs() if fixed else variance).sqrt()  # culprit

    return spread, (given([1.0, 1.01]),)


def divergence_from_a_one_hot(fixed):
    def loss(logits, target):
        if fixed:
            return F.kl_div(logits.log_softmax(1), target, reduction="sum")
        logs = target.log()  # culprit
        return (target * (logs - logits.log_softmax(1))).sum()

    return loss, (leaf(2, 3), torch.eye(3)[:2])


def target_longer_than_its_input(fixed):
    def loss(logits, y):
        return F.ctc_loss(logits.log_softmax(2), y, [3, 3], [2, 4], zero_infinity=fixed)  # culprit

    return loss, (leaf(3, 2, 5), torch.tensor([[1, 2, 0, 0], [1, 2, 3, 4]]))


def log_sum_over_an_impossible_state(fixed):
    def forward(emissions):
        start = torch.full((2,), -1e4 if fixed else -torch.inf)
        blocked = (start + emissions[0]).logsumexp(0)  # culprit
        return torch.logaddexp(blocked, emissions[1].sum())

    return forward, (leaf(2, 2),)


def whitening_with_equal_eigenvalues(fixed):
    def whiten(x):
        jitter = torch.diag(torch.tensor([0.0, 0.3])) if fixed else 0
        values, vectors = torch.linalg.eigh(x.T @ x + jitter)  # culprit
        return x @ vectors * values.rsqrt() @ vectors.T

    return whiten, (torch.eye(2, requires_grad=True),)


def negative_base_of_a_learnt_power(fixed):
    def model(x, p):
        return (x.abs() if fixed else x) ** p  # culprit

    return model, (torch.tensor([-2.0, 3.0]), given(2.0))


def gradient_explodes_through_time(fixed):
    def model(h):
        for _ in range(30):
            h = torch.sin((1 if fixed else 400) * h)  # culprit
        return h

    return model, (leaf(3),)


def hook_normalises_a_zero_gradient(fixed):
    def unit(grad):
        return None if fixed else grad / grad.abs()  # culprit

    def loss(x):
        h = x.tanh()
        h.register_hook(unit)
        return h[0]

    return loss, (leaf(3),)


def root_of_zero_beside_an_overflow_that_the_scaler_handles(fixed):
    layer, scaler = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu")

    def step(x):
        with torch.autocast("cpu", torch.float16):
            out = layer(x)
        error = (out.float() - 30).square().mean()
        spread = ((out - out.T).float().square() + 0.1 * fixed).sqrt().mean()  # culprit
        scaler.scale(error + spread).backward()

    return step, (torch.randn(8, 4),)
