"""Ordinary code, which must come out clean. Each case returns a function and its arguments."""

import dataclasses
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from diagnosis.bugs import function, given, leaf


def _mlp(*middle, width=6):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Linear(width, 3))


def _x(rows=8):
    return torch.randn(rows, 4)


def dropout():
    return _mlp(nn.ReLU(), nn.Dropout(0.3)), (_x(),)


def bias_before_batch_norm():
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2))
    return net, (torch.randn(2, 1, 6, 6),)


def bias_before_instance_norm_in_float64():
    net = nn.Sequential(nn.Conv1d(1, 2, 1), nn.InstanceNorm1d(2), nn.Conv1d(2, 1, 1)).double()
    return net, (torch.randn(2, 1, 4).double(),)


def relu_at_its_kink():
    return (lambda x: x.relu() + x.abs() + x.clamp(0, 1)), (given([0.0, 1.0, -1.0, 0.5, 0.0]),)


def tied_maxima():
    return (lambda x: x.max(0).values + x.sort(0).values[0]), (given([[1.0, 2.0], [1.0, 2.0]]),)


def attention_with_a_causal_mask():
    q, k, v = (nn.Linear(4, 4) for _ in range(3))

    def attend(x):
        scores = (q(x) @ k(x).T).masked_fill(torch.ones(8, 8).triu(1).bool(), -math.inf)
        return scores.softmax(-1) @ v(x)

    return attend, (_x(),)


def masked_logits_returned():
    net = _mlp(nn.Tanh())
    return (lambda x: net(x).masked_fill(torch.tensor([0, 0, 1]).bool(), -math.inf)), (_x(),)


def attention_pooling_with_a_scalar_bias():
    score = nn.Linear(4, 1)
    return (lambda x: (score(x).softmax(0) * x).sum(0)), (_x(),)


def transformer_with_padding():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    padding = torch.tensor([[False] * 3, [False, False, True]])
    return (lambda x: layer(x, src_key_padding_mask=padding)), (torch.randn(2, 3, 4),)


def metrics_logged():
    net, log = _mlp(nn.Tanh()), []

    def loss(x, y):
        logits = net(x)
        value = F.cross_entropy(logits, y)
        log.append((value.item(), float(logits.std()), logits.detach().numpy(), logits.tolist()))
        assert not math.isnan(value.item())
        return {"loss": value, "accuracy": (logits.argmax(1) == y).float().mean()}

    return loss, (_x(), torch.randint(3, (8,)))


def metrics_returned():
    net = _mlp(nn.Tanh())

    def loss(x):
        value = net(x).square().mean()
        return value, {"copy": value.detach(), "number": value.item(), "out": net(x).detach()}

    return loss, (_x(),)


def branch_on_a_logged_value():
    return (lambda x: x.square().sum() if x.sum().item() > 0 else x.abs().sum()), (leaf(5),)


def stable_softmax_by_hand():
    def softmax(x):
        e = (x - x.max(-1, keepdim=True).values.detach()).exp()
        return e / e.sum(-1, keepdim=True)

    return softmax, (leaf(3, 5),)


def stable_logsumexp_by_hand():
    def logsumexp(x):
        top, again = x.max().detach(), x.max().item()
        return top + (x - top).exp().sum().log() + again + (x - again).exp().sum().log()

    return logsumexp, ((100 + torch.randn(5)).requires_grad_(),)


def contrastive_loss_with_a_detached_maximum():
    def loss(z):
        z = F.normalize(z, dim=1)
        logits = z @ z.T / 0.1
        logits = logits - logits.max(1, keepdim=True)[0].detach()
        others = 1 - torch.eye(6)
        logs = logits - (logits.exp() * others).sum(1, keepdim=True).log()
        return -(logs * others).mean()

    return loss, (leaf(6, 4),)


def padded_embedding():
    table = nn.Embedding.from_pretrained(torch.randn(5, 3), freeze=False, padding_idx=0)
    return table, (torch.tensor([0, 1, 0, 3]),)


def sparse_embedding():
    return nn.Embedding(9, 3, sparse=True), (torch.tensor([0, 1, 1, 3]),)


def bounded_embedding_bag():
    return nn.EmbeddingBag(9, 3, max_norm=1.0), (torch.tensor([[0, 1], [1, 3]]),)


def frozen_layer():
    net = _mlp(nn.Tanh())
    net[0].requires_grad_(False)
    return net, (_x(),)


def frozen_teacher_under_no_grad():
    student, teacher = _mlp(nn.Tanh()), _mlp(nn.Tanh()).requires_grad_(False)

    def loss(x):
        with torch.no_grad():
            for mine, theirs in zip(student.parameters(), teacher.parameters(), strict=True):
                theirs.lerp_(mine, 0.0)
            target = teacher(x)
        return F.mse_loss(student(x), target)

    return loss, (_x(),)


def momentum_teacher_updated_in_forward():
    student, teacher = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)

    def loss(x):
        for mine, theirs in zip(student.parameters(), teacher.parameters(), strict=True):
            theirs.data = 0.99 * theirs.data + 0.01 * mine.data
        return F.mse_loss(student(x), teacher(x))

    return loss, (_x(),)


def low_rank_adapter():
    b = nn.Parameter(torch.zeros(2, 4))
    return (lambda x, a, b: x + x @ a @ b), (_x(), nn.Parameter(torch.randn(4, 2)), b)


def zero_gates_in_series():
    body, gate, last = _mlp(nn.Tanh()), nn.Linear(4, 3), nn.Linear(3, 2)
    for parameter in (*gate.parameters(), *last.parameters()):
        nn.init.zeros_(parameter)
    return (lambda x: last(x[:, :3] + gate(x) * body(x))), (_x(),)


def tiny_layer_scale():
    body, scale = _mlp(nn.GELU()), nn.Parameter(torch.full((3,), 1e-6))
    return (lambda x: x[:, :3] + scale * body(x)), (_x(),)


def autocast():
    net = _mlp(nn.LayerNorm(6), nn.GELU())

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            value = net(x).float().square().mean()
        value.item()
        return value

    return loss, (_x(),)


def bfloat16_model():
    return _mlp(nn.BatchNorm1d(6), nn.SiLU()).bfloat16(), (_x().bfloat16(),)


def float16_model():
    return _mlp(nn.Tanh()).half(), (_x().half(),)


def checkpointed():
    net = _mlp(nn.Tanh(), nn.Dropout(0.2))
    return (lambda x: checkpoint(net, x, use_reentrant=False)), (_x(),)


def checkpointed_reentrant():
    net = _mlp(nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 6))
    return (lambda x: checkpoint_sequential(net, 2, x, use_reentrant=True)), (leaf(8, 4),)


def float32_constant_in_float64():
    return (lambda x: (x * torch.tensor(0.1)).float().sin().double()), (
        leaf(5, dtype=torch.double),
    )


def nested_outputs():
    @dataclasses.dataclass
    class Result:
        parts: list
        label: str

    net = _mlp(nn.Tanh())
    return (lambda batch: {"a": Result([net(batch["x"][0]), None], "b")}), ({"x": [_x()]},)


def reparameterised_sample():
    def loss(mean, spread):
        q = torch.distributions.Normal(mean, spread.exp())
        z = q.rsample()
        return (z.square() + q.log_prob(z)).mean()

    return loss, (leaf(5), leaf(5))


def beta_sample():
    return (lambda a: torch.distributions.Beta(a.exp(), 2.0).rsample()), (leaf(5),)


def gamma_sample():
    return (lambda a: torch.distributions.Gamma(a.exp(), 2.0).rsample()), (leaf(5),)


def reinforce_with_discrete_actions():
    net = _mlp(nn.Tanh())

    def loss(x):
        policy = torch.distributions.Categorical(logits=net(x))
        action = policy.sample()
        return -(policy.log_prob(action) * (action + 1.0)).mean() - policy.entropy().mean()

    return loss, (_x(),)


def reinforce_with_continuous_actions():
    net = _mlp(nn.Tanh())

    def loss(x):
        policy = torch.distributions.Normal(net(x), 0.5)
        action = policy.sample()
        return (policy.log_prob(action).sum(1) * action.square().sum(1)).mean()

    return loss, (_x(),)


def python_and_numpy_randomness():
    def model(x):
        return x * random.random() + x.roll(np.random.randint(4)) * np.random.rand()

    return model, (leaf(5),)


def own_generators():
    first, second = torch.Generator().manual_seed(1), np.random.default_rng(1)
    return (lambda x: x * torch.rand(5, generator=first) * second.random()), (leaf(5),)


def layer_drop():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def model(layers, x):
        for layer in layers:
            x = x + layer(x) if torch.rand(()) < 0.7 else x
        return x

    return model, (layers, leaf(2, 4))


def mixture_of_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(4, 6)
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

        def forward(self, x):
            weight, chosen = self.router(x).softmax(1).max(1)
            out = torch.zeros_like(x)
            for i, expert in enumerate(self.experts):
                if (chosen == i).any():
                    out[chosen == i] = expert(x[chosen == i]) * weight[chosen == i, None]
            return out

    return Mixture(), (_x(3),)


def spectral_and_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        old = nn.utils.weight_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    new = nn.utils.parametrizations
    net = nn.Sequential(*old, new.spectral_norm(nn.Linear(4, 4)), new.orthogonal(nn.Linear(4, 4)))
    return net, (_x(),)


def max_norm_constraint():
    layer = nn.Linear(4, 3)

    def model(x):
        layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.3)
        with torch.no_grad():
            layer.bias.clamp_(-0.1, 0.1)
        return layer(x)

    return model, (_x(),)


def running_statistics_by_hand():
    mean = torch.zeros(4)

    def model(x):
        mean.data.mul_(0.9).add_(0.1 * x.data.mean(0))
        return x - x.mean(0)

    return model, (leaf(8, 4),)


def scores_masked_through_data():
    def attend(x):
        scores = x * 2
        scores.data.masked_fill_(torch.tensor([0, 0, 1]).bool(), -math.inf)
        return scores.softmax(-1)

    return attend, (leaf(2, 3),)


def harmless_writes():
    def model(x):
        out = torch.zeros(3, 4)
        out[0], out[1:] = x[0], x[1:] * 2
        out += 1
        return out.relu_().clone().mul_(3)

    return model, (leaf(3, 4),)


def pseudo_labels_and_hard_mining():
    def loss(logits):
        confidence, labels = logits.detach().softmax(1).max(1)
        each = F.cross_entropy(logits, labels, reduction="none") * (confidence > 0.3)
        return each.topk(3).values.mean() + each.sum() / (each > 0).sum()

    return loss, (leaf(6, 3),)


def matching_in_numpy():
    def loss(a, b):
        cost = torch.cdist(a, b)
        nearest = cost.detach().numpy().argmin(1)
        return cost[range(4), nearest].mean()

    return loss, (leaf(4, 2), torch.randn(5, 2))


def interpolation_with_floor():
    def lookup(table, x):
        position = x.sigmoid() * 3
        left = position.floor()
        return torch.lerp(table[left.long()], table[left.long() + 1], position - left)

    return lookup, (leaf(5), leaf(6))


def signed_root():
    return (lambda x: x.sign() * (x.abs() + 1e-3).sqrt()), (leaf(6),)


def smooth_l1_by_hand():
    def loss(x):
        small = (x.abs() < 1).detach().float()
        return (small * x * x / 2 + (1 - small) * (x.abs() - 0.5)).sum()

    return loss, (leaf(6),)


def gradient_penalty():
    net = _mlp(nn.Tanh())

    def loss(x):
        score = net(x.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    return loss, (_x(),)


def penalty_alone():
    net = _mlp(nn.Tanh())

    def loss(x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    return loss, (_x(),)


def adversarial_training():
    net = _mlp(nn.Tanh())

    def loss(x):
        probe = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(probe).square().sum(), probe)
        return net(x + 0.1 * slope.sign()).square().mean()

    return loss, (_x(),)


def whole_training_step():
    net = _mlp(nn.BatchNorm1d(6), nn.ReLU())
    optimiser = torch.optim.Adam(net.parameters())

    def step(x):
        optimiser.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        return loss.item()

    return step, (_x(),)


def packed_recurrent_network():
    rnn = nn.LSTM(4, 3, 2, bidirectional=True, dropout=0.1)

    def model(x):
        return rnn(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1][0]

    return model, (torch.randn(3, 2, 4),)


def siamese_difference():
    net = _mlp(nn.Tanh())
    return (lambda a, b: (net(a) - net(b)).square().mean()), (_x(), _x())


def triplet_loss():
    net = _mlp(nn.Tanh())
    return (lambda *xs: F.triplet_margin_loss(*map(net, xs))), (_x(), _x(), _x())


def perfect_prediction():
    x = leaf(5)
    return (lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y)), (x, x.detach().clone())


def confident_and_right():
    return F.cross_entropy, (given([[30.0, 0.0], [0.0, 200.0]]), torch.tensor([0, 1]))


def blank_dummy_input():
    return _mlp(nn.Tanh()), (torch.zeros(2, 4),)


def flat_image_with_a_safe_root():
    def edges(x):
        return (x.diff(dim=0)[:, 1:].square() + x.diff(dim=1)[1:].square() + 1e-8).sqrt().mean()

    return edges, (torch.ones(3, 3, requires_grad=True),)


def activation_as_the_argument():
    net = _mlp(nn.Tanh())
    return (lambda h, keep=net: h.relu_().square().mean()), (net(_x()),)


def one_part_of_a_closure():
    model = nn.ModuleDict({"encoder": _mlp(nn.Tanh()), "decoder": nn.Linear(3, 4)})
    return (lambda x: model.encoder(x)), (_x(),)


def functional_transforms():
    net = _mlp(nn.Tanh())
    return (lambda x: torch.vmap(torch.func.jacrev(net))(x).sum(1) + net(x)[:, :1]), (_x(),)


def traced_module():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(_mlp(nn.Tanh()), _x()), (_x(),)


def lazy_module():
    return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), (_x(),)


def complex_spectrum():
    def model(x, w):
        return torch.fft.irfft(torch.fft.rfft(x) * w), torch.fft.fft(x)

    return model, (leaf(6), leaf(4, dtype=torch.complex64))


def sparse_adjacency():
    return (lambda a, x: torch.sparse.mm(a, x)), (torch.eye(3).to_sparse(), leaf(3, 2))


def cholesky_of_a_leaf():
    a = torch.randn(3, 3)
    return torch.linalg.cholesky, ((a @ a.T + torch.eye(3)).requires_grad_(),)


def observing_hooks():
    net, seen = _mlp(nn.Tanh()), []
    net[2].register_full_backward_hook(lambda module, into, out: seen.append(out))
    net[0].register_forward_hook(lambda module, into, out: seen.append(out.detach()))
    net[0].weight.register_hook(seen.append)
    return net, (_x(),)


def custom_relu_at_its_kink():
    return function(torch.relu, lambda g, x: g * (x > 0)), (given([0.0, 1.0, -1.0, 0.0]),)


def custom_clamp_at_its_bounds():
    clamp = function(lambda x: x.clamp(-1, 1), lambda g, x: g * (x.abs() <= 1))
    return clamp, (given([1.0, -1.0, 0.3, 2.0]),)


def custom_function_in_float32_inside():
    sine = function(lambda x: x.float().sin().to(x), lambda g, x: (g * x.float().cos()).to(x))
    return sine, (leaf(20, dtype=torch.float64),)


def custom_function_in_bfloat16():
    def backward(g, x):
        p = x.softmax(-1)
        return p * (g - (g * p).sum(-1, True))

    return function(lambda x: x.softmax(-1), backward), (leaf(4, 9, dtype=torch.bfloat16),)


def custom_function_under_autocast():
    product = function(torch.mm, lambda g, a, b: (g.to(a) @ b.T, a.T @ g.to(a)))
    return torch.autocast("cpu", torch.bfloat16)(lambda a, b: product(a, b)), (
        leaf(3, 4),
        leaf(4, 2),
    )


def custom_function_through_numpy():
    def backward(g, x):
        return torch.from_numpy(g.numpy() * np.cos(x.detach().numpy()))

    return function(lambda x: torch.from_numpy(np.sin(x.detach().numpy())), backward), (leaf(3, 2),)


def custom_function_of_a_symmetric_matrix():
    def backward(g, a):
        return g * a.inverse()

    a = torch.randn(3, 3)
    log_det = function(lambda a: torch.linalg.eigvalsh(a).log().sum(), backward)
    return log_det, ((a @ a.T + torch.eye(3)).requires_grad_(),)


def custom_function_in_place_with_extras():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            order = x.argsort()
            ctx.mark_dirty(x)
            ctx.mark_non_differentiable(order)
            ctx.factor = factor
            return x.mul_(factor), order

        @staticmethod
        def backward(ctx, grad, _):
            return grad * ctx.factor, None

    return (lambda x: Double.apply(x + 1, 2)), (leaf(5),)


def custom_checkpoint():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x):
            ctx.module, ctx.x = module, x.detach().requires_grad_()
            return module(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.module(ctx.x).backward(grad)
            return None, ctx.x.grad

    return Recompute.apply, (_mlp(nn.Tanh()), leaf(8, 4))


def compiled_module():
    return torch.compile(_mlp(nn.Tanh()), backend="eager"), (_x(),)


def quantisation_aware_layer():
    def model(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -128, 127)

    return model, (leaf(6),)


def pruned_layer():
    return prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5), (_x(),)


def tied_weights():
    table, head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5)
    head.weight = table.weight
    return nn.Sequential(table, head), (torch.tensor([0, 1, 4]),)


def meta_learning_step():
    net = _mlp(nn.Tanh())

    def loss(x):
        weights = dict(net.named_parameters())
        grads = torch.autograd.grad(
            net(x).square().mean(), list(weights.values()), create_graph=True
        )
        fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads, strict=True)}
        return torch.func.functional_call(net, fast, x.flip(1)).abs().mean()

    return loss, (_x(),)


def hypernetwork_with_a_template():
    template, maker = nn.Linear(4, 2, bias=False), nn.Linear(3, 8)

    def model(z, x):
        return torch.func.functional_call(template, {"weight": maker(z).view(2, 4)}, x)

    return model, (torch.randn(3), _x())


def heat_equation_residual():
    net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))

    def loss(points):
        (first,) = torch.autograd.grad(net(points).sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] - second[:, 0]).square().mean()

    return loss, (leaf(5, 2),)


def penalty_on_a_relu_critic():
    net = _mlp(nn.LeakyReLU(0.2))

    def loss(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return loss, (_x(),)


def both_steps_of_a_gan():
    maker, critic = nn.Linear(4, 4), _mlp(nn.Tanh())
    first, second = (torch.optim.SGD(net.parameters(), 0.1) for net in (critic, maker))

    def step(x):
        fake = maker(torch.randn(8, 4))
        (critic(fake.detach()).mean() - critic(x).square().mean()).backward()
        first.step()
        critic(fake).square().mean().backward()
        second.step()

    return step, (_x(),)


def scaled_training_step():
    net = _mlp(nn.Tanh())
    optimiser, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 256.0)

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = net(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        return loss

    return step, (_x(),)


def descent_by_hand():
    def descend(w, x):
        for _ in range(3):
            loss = (x @ w).square().mean()
            loss.backward()
            w.data -= 0.1 * w.grad.data
            w.grad.zero_()
        return loss

    return descend, (leaf(4), _x())


def greedy_decoding_with_teacher_loss():
    table, cell, head = nn.Embedding(5, 3), nn.GRUCell(3, 3), nn.Linear(3, 5)

    def loss(targets):
        token, h, total = torch.zeros(1, dtype=torch.long), None, 0
        for target in targets:
            logits = head(h := cell(table(token), h))
            total = total + F.cross_entropy(logits, target[None])
            token = logits.topk(1)[1].view(1).detach()
            if token.item() == 9:
                break
        return total

    return loss, (torch.randint(5, (4,)),)


def loss_divided_by_a_count():
    def loss(logits):
        positive = logits > -0.5
        return logits[positive].square().sum() / max(positive.sum().item(), 1)

    return loss, (leaf(12),)


def loop_until_converged():
    def root(a):
        x = torch.ones_like(a)
        while (x * x - a).abs().max().item() > 1e-5:
            x = (x + a / x) / 2
        return x

    return root, (given([2.0, 3.0]),)


def load_balancing_term():
    def loss(logits):
        share = F.one_hot(logits.argmax(1), 3).float().mean(0)
        return logits.square().mean() + 3 * (share * logits.softmax(1).mean(0)).sum()

    return loss, (leaf(8, 3),)


def wrapped_angle():
    return (lambda a: (a - 2 * math.pi * (a / 2 / math.pi).round()).square().sum()), (
        given([4.0, 1.0]),
    )


def wrapped_scalar_angle():
    return (lambda a: a - 2 * math.pi * (a / 2 / math.pi).round()), (given(4.0),)


def rescaled_for_a_safe_norm():
    def norm(x):
        scale = x.detach().abs().max()
        return scale * (x / scale).square().sum().sqrt()

    return norm, (leaf(6),)


def envelope_of_an_inner_optimum():
    def loss(x):
        best = x.softmax(0).detach()
        return (best * x).sum() - (best * best.log()).sum()

    return loss, (leaf(5),)


def double_where():
    def safe(x):
        good = x > 0
        return torch.where(good, torch.where(good, x, 1).sqrt(), 0)

    return safe, (given([0.0, -1.0, 4.0]),)


def zero_distance_on_the_diagonal():
    return (lambda x: torch.cdist(x, x) + (x[:, None] - x).norm(dim=-1)), (leaf(4, 2),)


def partly_saturated():
    return (lambda x: x.tanh() + x.sigmoid() + x.softmax(0)), (given([-90.0, 0.3, 90.0, 89.0]),)


def large_but_stable_logits():
    return (lambda x: x.logsumexp(0) + F.softplus(x).sum()), (given([1000.0, 990.0, -1000.0]),)


def tiny_loss():
    net = _mlp(nn.Tanh())
    return (lambda x: 1e-9 * net(x).softmax(1).square().mean()), (_x(),)


def huge_loss():
    net = _mlp(nn.Sigmoid())
    return (lambda x: (net(x) - 1e6).square().sum()), (_x(),)


def mean_after_the_last_norm():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    return (lambda x: layer(x).square().mean()), (torch.randn(3, 2, 4),)


def deep_recurrence():
    cell = nn.RNNCell(4, 4)

    def model(xs, first):
        h = first
        for x in xs:
            h = cell(x, h)
        return h

    return model, (torch.randn(60, 1, 4), torch.zeros(1, 4))


def learnt_initial_state_of_a_long_sequence():
    rnn = nn.LSTM(4, 4)
    return (lambda xs, h: rnn(xs, (h, h))[0]), (torch.randn(60, 1, 4), leaf(1, 1, 4))


def single_step_of_a_cell():
    return nn.LSTMCell(4, 3), (_x(),)


def batch_with_one_class():
    net = _mlp(nn.ReLU())
    return (lambda x: F.cross_entropy(net(x), torch.zeros(8).long(), torch.rand(3))), (_x(),)


def distribution_returned():
    net = nn.Linear(4, 2)
    return (lambda x: torch.distributions.Normal(net(x), 1.0)), (_x(),)


def action_and_log_prob_returned():
    net = nn.Linear(4, 2)

    def act(x):
        policy = torch.distributions.Normal(net(x), 1.0)
        action = policy.sample()
        return action, policy.log_prob(action)

    return act, (_x(),)


def gaussian_policy_with_a_python_environment():
    net = nn.Linear(4, 1)

    def loss(x):
        policy = torch.distributions.Normal(net(x), 1.0)
        action = policy.sample()
        return -(policy.log_prob(action) * -abs(action.item() - 1)).sum()

    return loss, (torch.randn(4),)


def mixture_density():
    def loss(logits, means):
        d = torch.distributions
        mixture = d.MixtureSameFamily(d.Categorical(logits=logits), d.Normal(means, 1.0))
        return -mixture.log_prob(torch.randn(5)).mean()

    return loss, (leaf(3), leaf(3))


def relaxed_and_multivariate_samples():
    def draw(logits, a):
        d = torch.distributions
        first = d.RelaxedOneHotCategorical(torch.tensor(0.7), logits=logits).rsample()
        return first, d.MultivariateNormal(logits, a @ a.T + torch.eye(3)).rsample()

    return draw, (leaf(3), leaf(3, 3))


def student_sample():
    return (lambda n: torch.distributions.StudentT(n.exp() + 2).rsample()), (leaf(4),)


def nested_tensor():
    layer = nn.Linear(4, 2)
    rows = torch.nested.nested_tensor([_x(2), _x(3)], layout=torch.jagged)
    return (lambda rows: layer(rows).values()), (rows,)


def sparse_parameter():
    return (lambda a, x: torch.sparse.mm(a, x)), (
        torch.eye(3).to_sparse().requires_grad_(),
        leaf(3, 2),
    )


def tensor_subclass():
    class Image(torch.Tensor):
        pass

    return _mlp(nn.Tanh()), (_x().as_subclass(Image),)


def same_tensor_twice():
    x = leaf(3)
    return torch.mul, (x, x)


def argument_returned_as_it_is():
    return (lambda x, empty: (x, empty * 2)), (leaf(3), leaf(0))


def activations_kept_on_the_cpu():
    net = _mlp(nn.ReLU())

    def model(x):
        with torch.autograd.graph.save_on_cpu():
            return net(x)

    return model, (_x(),)


def memory_queue_updated_after_use():
    queue = torch.randn(6, 4)

    def loss(q):
        logits = q @ queue.clone().T
        queue[:2] = q.detach()
        return logits.logsumexp(1).mean()

    return loss, (leaf(2, 4),)


def cached_table_grown_on_demand():
    class Rotary(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(len(x)).to(x).cos()
            return x * self.table[:, None]

    return Rotary(), (leaf(3, 2),)


def initialised_from_its_first_batch():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.ready = nn.Parameter(torch.zeros(4)), False

        def forward(self, x):
            if not self.ready:
                self.shift.data.copy_(-x.mean(0).data)
                self.ready = True
            return (x + self.shift).tanh()

    return nn.Sequential(nn.Linear(4, 4), ActNorm()), (_x(),)


def spectral_norm_by_hand():
    def model(w, u):
        with torch.no_grad():
            for _ in range(20):
                v = F.normalize(w.T @ u, dim=0)
                u = F.normalize(w @ v, dim=0)
        return w / (u @ w @ v)

    return model, (leaf(3, 2), torch.randn(3))


def masked_convolution():
    conv, mask = nn.Conv1d(1, 2, 3), torch.tensor([1.0, 1.0, 0.0])

    def model(x):
        conv.weight.data *= mask
        return conv(x)

    return model, (torch.randn(2, 1, 6),)


def empty_loss_kept_in_the_graph():
    def loss(scores, boxes, positive):
        box = boxes[positive].abs().sum() if positive.any() else boxes.sum() * 0
        return scores.square().mean() + box

    net = nn.Linear(4, 3)
    return (lambda x: loss(net(x)[:, 0], net(x)[:, 1:], torch.zeros(8).bool())), (_x(),)


def implicit_gradient_of_a_solver():
    def solve(a):
        x = torch.ones_like(a)
        while (x**3 + x - a).abs().max() > 1e-5:
            x = x - (x**3 + x - a) / (3 * x * x + 1)
        return x

    return function(solve, lambda g, a: g / (3 * solve(a) ** 2 + 1)), (leaf(4),)


def custom_sort_and_sparsemax_like_kinks():
    def backward(g, x):
        return torch.zeros_like(x).scatter(0, x.argmax(0, True), g[None])

    return function(lambda x: x.max(0).values, backward), (leaf(50, 40),)


def custom_cross_entropy_that_reuses_its_buffer():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, y):
            ctx.save_for_backward(logits.softmax(1), y)
            return F.cross_entropy(logits, y)

        @staticmethod
        def backward(ctx, grad):
            p, y = ctx.saved_tensors
            p[range(len(y)), y] -= 1
            return p.mul_(grad / len(y)), None

    return Loss.apply, (leaf(4, 3), torch.randint(3, (4,)))


def custom_function_with_setup_context():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(x, factor=2.0):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    by_name = {"factor": 3.0} if torch.__version__ >= "2.13" else {}
    return (lambda x: Scale.apply(Scale.apply(x), **by_name)), (leaf(3),)


def custom_layer_norm_of_large_values():
    def forward(x):
        return (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()

    def backward(g, x):
        y, spread = forward(x), (x.var(-1, False, True) + 1e-5).sqrt()
        return (g - g.mean(-1, True) - y * (g * y).mean(-1, True)) / spread

    return function(forward, backward), ((1000 + torch.randn(3, 8)).requires_grad_(),)


def custom_function_in_half_only():
    cube = function(lambda x: (x.half() ** 3).to(x), lambda g, x: 3 * g * x * x)
    return cube, (leaf(30),)


def custom_function_in_numpy_float32():
    def forward(x):
        return torch.from_numpy(np.tanh(x.detach().numpy().astype(np.float32))).to(x)

    return function(forward, lambda g, x: g * (1 - x.tanh() ** 2)), (leaf(30, dtype=torch.float64),)


def batch_updated_as_it_passes_through():
    def model(batch):
        batch["x"] = batch["x"].tanh()
        return batch["x"].square().mean()

    return model, ({"x": leaf(3)},)


def image_started_from_its_own_target():
    content = torch.randn(4)
    return (lambda x, y: F.mse_loss(x, y) + x.sin().sum()), (nn.Parameter(content), content)


def discriminator_loss():
    maker, critic = nn.Linear(4, 4), _mlp(nn.Tanh())[:2].append(nn.Linear(6, 1))
    return (lambda x: (F.softplus(-critic(x)) + F.softplus(critic(maker(x).detach()))).mean()), (
        _x(),
    )


def discriminator_on_one_joined_batch():
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def loss(x):
        with torch.no_grad():
            fake = maker(torch.randn_like(x))
        real, made = critic(torch.cat([x, fake])).chunk(2)
        return F.softplus(-real).mean() + F.softplus(made).mean()

    return loss, (_x(),)


def critic_frozen_for_the_generator_step():
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def loss(x):
        critic.requires_grad_(False)
        score = critic(maker(x))
        critic.requires_grad_(True)
        return F.softplus(-score).mean()

    return loss, (_x(),)


def adapter_switched_off_for_a_reference_pass():
    base, adapter = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)

    def loss(x):
        for parameter in adapter.parameters():
            parameter.requires_grad = False
        reference = base(x)
        adapter.requires_grad_()
        return (base(x) + adapter(x) - reference).square().mean()

    return loss, (_x(),)


def target_network_that_was_never_frozen():
    online, target = _mlp(nn.Tanh()), _mlp(nn.Tanh())

    def loss(x):
        with torch.no_grad():
            goal = 1 + 0.9 * target(x).max(1).values
        return F.smooth_l1_loss(online(x)[:, 0], goal)

    return loss, (_x(),)


def advantage_of_an_actor_critic():
    trunk, actor, critic = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 1)

    def loss(x):
        policy = torch.distributions.Categorical(logits=actor(trunk(x)))
        advantage = x[:, 0] - critic(trunk(x))[:, 0]
        gain = policy.log_prob(policy.sample()) * advantage.detach()
        return advantage.square().mean() - gain.mean() - 0.01 * policy.entropy().mean()

    return loss, (_x(),)


def probe_on_features_that_no_optimiser_trains():
    body, head = nn.Linear(4, 4), nn.Linear(4, 2)
    optimiser = torch.optim.SGD(head.parameters(), 0.1)

    def step(x):
        head(body(x).detach()).square().mean().backward()
        optimiser.step()

    return step, (_x(),)


def master_weights_and_an_average():
    net, average = nn.Linear(4, 2), nn.Linear(4, 2)
    masters = [nn.Parameter(p.detach().clone()) for p in net.parameters()]
    optimiser = torch.optim.SGD(masters, 0.1)

    def step(x):
        net(x).square().mean().backward()
        for master, parameter in zip(masters, net.parameters(), strict=True):
            master.grad = parameter.grad
        optimiser.step()
        with torch.no_grad():
            average.weight.lerp_(masters[0], 0.1)

    return step, (_x(),)


def overflow_that_the_scaler_handles():
    net = _mlp(nn.Tanh())
    optimiser, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**24)

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = net(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()

    return step, (_x(),)


def bound_chosen_by_comparison_with_a_detached_copy():
    def loss(x):
        bounded = x.detach().clamp(-0.5, 0.5)
        return torch.where(x == bounded, x, bounded).exp().sum()

    return loss, (leaf(30),)


def pruned_by_its_own_zeros():
    return (lambda w: (w * (w != 0)).exp().sum()), (given([0.0, 1.0, -2.0]),)


def ctc_on_a_leaf_of_log_probabilities():
    scores = torch.randn(6, 1, 4).log_softmax(2).requires_grad_()
    return (lambda x: F.ctc_loss(x, torch.tensor([[1, 2]]), (6,), (2,))), (scores,)


def terms_that_are_met_or_empty():
    layer = nn.Linear(4, 3)

    def loss(x, chosen):
        out = layer(x)
        margin, free_bits = F.relu(out.norm(dim=1) - 100).mean(), out.square().clamp(min=50).mean()
        return out.sin().mean() + margin + free_bits + (out.sum(1) * chosen).sum() + 0 * out.sum()

    return loss, (torch.randn(5, 4), torch.zeros(5))


def lazy_module_inside_a_lambda():
    net = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    return (lambda x: net(x).sin().sum()), (_x(),)


def complex_half():
    return torch.Tensor.chalf, (leaf(4),)


def layer_run_on_another_thread():
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)

    def loss(x):
        with ThreadPoolExecutor(1) as pool:
            return second(pool.submit(first, x).result()).square().mean()

    return loss, (_x(),)


def baseline_of_a_policy_written_by_hand():
    actor, critic = nn.Linear(4, 3), nn.Linear(4, 1)

    def loss(x):
        advantage = x[:, 0] - critic(x)[:, 0]
        return (advantage.square() - actor(x).log_softmax(1)[:, 1] * advantage.detach()).mean()

    return loss, (_x(),)


def one_of_two_heads_on_a_body_that_is_left_out():
    body, heads = nn.Linear(4, 3), [nn.Linear(3, 2), nn.Linear(3, 2)]
    optimiser, head = torch.optim.SGD(nn.ModuleList(heads).parameters(), 0.1), heads[0]

    def step(x):
        head(body(x)).square().mean().backward()
        optimiser.step()

    return step, (_x(),)


def softmax_shifted_by_a_number_under_autocast():
    net = _mlp(nn.Tanh())

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            scores = net(x).flatten()
        weights = (scores - scores.max().item()).exp()
        return (weights / weights.sum()).float().square().sum()

    return loss, (_x(),)


def detector_with_no_positives_in_the_batch():
    body, classes, boxes = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(5, 4)

    def loss(x):
        features = body(x)
        return -classes(features).log_softmax(1)[:, 0].mean() + boxes(features).sum() * 0

    return loss, (_x(),)


def spare_weights_are_touched_for_ddp():
    net, spare = nn.Linear(4, 1), nn.Linear(4, 2)
    return lambda x: net(x).square().mean() + 0 * sum(p.sum() for p in spare.parameters()), (_x(),)


def shift_is_initialised_from_the_first_batch():
    shift, state = nn.Parameter(torch.zeros(4)), {"ready": False}
    mix = nn.Parameter(torch.randn(4, 4))

    def loss(x):
        if not state["ready"]:
            with torch.no_grad():
                shift.copy_(-x.mean(0))
            state["ready"] = True
        return ((x + shift) @ mix).square().mean()

    return loss, (_x(),)


def state_is_carried_over_from_the_last_chunk():
    layer = nn.LSTM(4, 3)
    _, carried = layer(_x())

    def loss(x, state):
        return layer(x, tuple(part.detach() for part in state))[0].square().mean()

    return loss, (_x(), carried)


def temperature_of_a_soft_actor_critic():
    actor, temperature = nn.Linear(4, 2), nn.Parameter(torch.zeros(()))

    def loss(x):
        policy = torch.distributions.Normal(actor(x), 1.0)
        score = policy.log_prob(policy.rsample()).sum(1)
        return -(temperature.exp() * (score - 2).detach()).mean()

    return loss, (_x(),)


def every_view_is_compared_with_every_view():
    layer = nn.Linear(4, 3)

    def loss(x, other):
        views = [layer(x), layer(other)]
        apart = sum(nn.functional.mse_loss(a, b) for a in views for b in views)
        return views[0].logsumexp(1).mean() + apart

    return loss, (_x(), _x() * 2)


def actor_and_temperature_share_a_loss():
    actor, temperature = nn.Linear(4, 2), nn.Parameter(torch.zeros(()))

    def loss(x):
        policy = torch.distributions.Normal(0.0, actor(x).exp())
        score = policy.log_prob(policy.rsample()).sum(1)
        return 0.2 * score.mean() - (temperature * (score - 2).detach()).mean()

    return loss, (_x(),)


def generator_steps_before_the_discriminators_loss():
    generator, judge = nn.Linear(4, 4), nn.Linear(4, 1)
    optimiser, softplus = torch.optim.SGD(generator.parameters(), 0.1), nn.functional.softplus

    def step(real, noise):
        fake = generator(noise)
        softplus(-judge(fake)).mean().backward()
        optimiser.step()
        return softplus(-judge(real)).mean() + softplus(judge(fake.detach())).mean()

    return step, (torch.randn(2, 3, 4), _x())
