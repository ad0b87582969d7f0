import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from diagnosis.bugs import given, leaf


def terms_gathered_by_torch_tensor(fixed):
    """thuml/predrnn-pytorch#11"""

    def loss(x, w):
        parts = [(x @ w).tanh()[t].abs().mean() for t in range(3)]
        extra = torch.stack(parts) if fixed else torch.tensor(parts)  # culprit
        return (x @ w).square().mean() + 0.1 * extra.mean()

    return loss, (torch.randn(3, 4), leaf(4, 2))


def terms_gathered_by_legacy_constructor(fixed):
    def loss(w):
        parts = [row.norm() for row in w]
        joined = torch.stack(parts) if fixed else torch.Tensor(parts)  # culprit
        return joined.mean().requires_grad_()

    return loss, (leaf(3, 2),)


def regulariser_on_detached_weights(fixed):
    """yifita/deep_cage#16"""

    def loss(cage, points):
        weights = (points @ cage.T).tanh()
        kept = weights if fixed else weights.detach()  # culprit
        return (weights @ cage - points).square().mean() + F.relu(-kept).square().mean()

    return loss, (leaf(4, 3), torch.randn(6, 3))


def adversarial_term_logged_too_early(fixed):
    """guopengf/FL-MRCM#10"""
    net, critic = nn.Linear(3, 3), nn.Linear(3, 1).requires_grad_(False)

    def loss(x):
        adversarial = F.softplus(-critic(net(x))).mean()
        adversarial = adversarial if fixed else adversarial.detach().item()  # culprit
        return F.l1_loss(net(x), x) + adversarial

    return loss, (torch.randn(5, 3),)


def compression_network_detached(fixed):
    """lucidrains/compressive-transformer-pytorch#5"""

    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.compress = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            small = self.compress(x)
            small = small if fixed else small.detach()  # culprit
            return self.read(x).square().mean(), F.mse_loss(small, x)

    return Memory(), (torch.randn(3, 4),)


def distance_through_numpy(fixed):
    def loss(a, b):
        if fixed:
            return (a - b).square().sum(1).mean()
        gap = a.detach().cpu().numpy() - b.numpy()  # culprit
        return torch.tensor(np.square(gap).sum(1).mean(), requires_grad=True)

    return loss, (leaf(4, 3), torch.randn(4, 3))


def blur_through_numpy_beside_a_skip(fixed):
    def model(x, w):
        h = x @ w
        if fixed:
            return h + h.roll(1, 0)
        array = h.data.numpy()  # culprit
        return h + torch.from_numpy(np.roll(array, 1, 0))

    return model, (torch.randn(4, 3), leaf(3, 3))


def rotation_built_from_math(fixed):
    def rotate(angle, points):
        if fixed:
            c, s = angle.cos(), angle.sin()
        else:
            c, s = math.cos(angle), math.sin(angle)  # culprit
        return torch.stack([c * points[0] - s * points[1], s * points[0] + c * points[1]])

    return rotate, (given(0.4), leaf(2, 5))


def scale_read_as_a_float(fixed):
    def normalise(x):
        return x / (x.norm() if fixed else float(x.norm()))  # culprit

    return normalise, (leaf(5),)


def weight_decay_on_data(fixed):
    net = nn.Linear(4, 2)

    def loss(x):
        total = net(x).square().mean()
        for p in net.parameters():
            total = total + 1e-4 * (p if fixed else p.data).abs().sum()  # culprit
        return total

    return loss, (torch.randn(3, 4),)


def consolidation_through_state_dict(fixed):
    net = nn.Linear(3, 2)
    anchor = torch.randn(2, 3)

    def loss(x):
        weights = net.state_dict(keep_vars=fixed)  # culprit
        return net(x).square().mean() + (weights["weight"] - anchor).square().sum()

    return loss, (torch.randn(3, 3),)


def frozen_critic_under_no_grad(fixed):
    actor, critic = nn.Linear(3, 2), nn.Linear(2, 1).requires_grad_(False)

    def loss(state):
        action = actor(state).tanh()
        with torch.set_grad_enabled(fixed):
            value = critic(action)  # culprit
        return -value.mean() + 0.01 * action.square().mean()

    return loss, (torch.randn(4, 3),)


def encoder_with_a_leftover_decorator(fixed):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)

        def features(self, x):
            return self.b(self.a(x).tanh())  # culprit

        @torch.no_grad()
        def encode(self, x):
            return self.features(x)

        def forward(self, x):
            return self.head(self.features(x) if fixed else self.encode(x))

    return Net(), (torch.randn(4, 3),)


def decoder_under_inference_mode(fixed):
    decoder = nn.Linear(3, 4).requires_grad_(False)

    def loss(z):
        with torch.inference_mode(not fixed):
            image = decoder(z)  # culprit
        return image.clone().square().mean() + z.square().mean()

    return loss, (leaf(2, 3),)


def rewrapped_in_variable(fixed):
    def loss(x, w):
        h = (x @ w).tanh()
        h = h if fixed else torch.autograd.Variable(h, requires_grad=True)  # culprit
        return h.square().mean()

    return loss, (torch.randn(3, 3), leaf(3, 2))


def generated_weight_set_through_data(fixed):
    hyper, layer = nn.Linear(2, 6), nn.Linear(3, 2, bias=False).requires_grad_(False)

    def model(z, x):
        weight = hyper(z).view(2, 3)
        if fixed:
            return F.linear(x, weight)
        layer.weight.data = weight  # culprit
        return layer(x)

    return model, (torch.randn(2), leaf(4, 3))


def generated_weight_copied_in(fixed):
    hyper, layer = nn.Linear(2, 6), nn.Linear(3, 2, bias=False)

    def model(z, x):
        weight = hyper(z).view(2, 3)
        if fixed:
            return F.linear(x, weight)
        layer.weight.data.copy_(weight)  # culprit
        return layer(x)

    return model, (torch.randn(2), torch.randn(4, 3))


def adapted_weights_loaded(fixed):
    layer = nn.Linear(3, 2, bias=False)

    def model(rate, x):
        adapted = {"weight": torch.ones(2, 3) * rate}
        if fixed:
            return torch.func.functional_call(layer, adapted, x)
        layer.load_state_dict(adapted)  # culprit
        return layer(x)

    return model, (given(0.1), torch.randn(4, 3))


def penalty_without_create_graph(fixed):
    critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def loss(x):
        score = critic(x.requires_grad_())
        options = {"create_graph": fixed, "retain_graph": True}
        (slope,) = torch.autograd.grad(score.sum(), x, **options)  # culprit
        return score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return loss, (torch.randn(4, 3),)


def first_order_inner_loop(fixed):
    def loss(w, x, y):
        inner = (x @ w - y).square().mean()
        (g,) = torch.autograd.grad(inner, w, create_graph=fixed)  # culprit
        return (x.flip(1) @ (w - 0.1 * g) - y).square().mean()

    return loss, (leaf(3), torch.randn(5, 3), torch.randn(5))


def latent_drawn_with_sample(fixed):
    encoder, decoder = nn.Linear(4, 4), nn.Linear(2, 4)

    def loss(x):
        mean, spread = encoder(x).chunk(2, 1)
        q = torch.distributions.Normal(mean, spread.exp())
        z = q.rsample() if fixed else q.sample()  # culprit
        kl = torch.distributions.kl_divergence(q, torch.distributions.Normal(0.0, 1.0))
        return F.mse_loss(decoder(z), x) + kl.mean()

    return loss, (torch.randn(3, 4),)


def soft_actor_drawn_with_sample(fixed):
    actor, critic = nn.Linear(3, 2), nn.Linear(2, 1).requires_grad_(False)

    def loss(state):
        policy = torch.distributions.Normal(actor(state), 0.5)
        action = policy.rsample() if fixed else policy.sample()  # culprit
        return (0.2 * policy.log_prob(action).sum(1, True) - critic(action.tanh())).mean()

    return loss, (torch.randn(4, 3),)


def reentrant_checkpoint_on_data(fixed):
    stem, head = nn.Linear(3, 3), nn.Linear(3, 1)

    def model(x):
        return head(checkpoint(stem, x, use_reentrant=not fixed))  # culprit

    return model, (torch.randn(4, 3),)


def parameters_passed_in_a_list(fixed):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            ctx.w = weights[0]
            return x * weights[0]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.w, None

    def model(x, w):
        return x * w if fixed else Scale.apply(x, [w])  # culprit

    return model, (leaf(3), leaf(3))


def hidden_state_detached_each_step(fixed):
    cell = nn.GRUCell(2, 3)

    def model(xs):
        h = torch.zeros(1, 3)
        for x in xs:
            h = cell(x, h if fixed else h.detach())  # culprit
        return h

    return model, (torch.randn(4, 1, 2),)


def sorted_in_python(fixed):
    def loss(scores):
        if fixed:
            return scores.topk(2).values.sum()
        best = sorted(scores.tolist())[-2:]  # culprit
        return scores.new_tensor(best).sum()

    return loss, (leaf(5),)


def copied_before_use(fixed):
    def model(w, x):
        twin = w.clone() if fixed else copy.deepcopy(w)  # culprit
        return x @ twin

    return model, (leaf(3, 2), torch.randn(4, 3))


def one_coordinate_rebuilt(fixed):
    def box(p):
        width = p[2] - p[0]
        width = width if fixed else torch.tensor(width.item())  # culprit
        return torch.stack([p[0], p[1], width, p[3] - p[1]])

    return box, (leaf(4),)


def decoder_tied_through_data(fixed):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = nn.Linear(4, 2)
            self.back = self.encode.weight.data.T

        def forward(self, x):
            return self.encode(x).tanh() @ (self.encode.weight if fixed else self.back.T)

    return Tied(), (torch.randn(3, 4),)


def tiny_term_read_with_item(fixed):
    def loss(x):
        smooth = x.diff().abs().sum()
        return x.square().mean() + 1e-5 * (smooth if fixed else smooth.item())  # culprit

    return loss, (leaf(16),)


def grid_from_linspace(fixed):
    def model(end, x):
        grid = end * torch.linspace(0, 1, 4) if fixed else torch.linspace(0, end, 4)  # culprit
        return (grid * x).sin()

    return model, (given(2.0), leaf(4))


def slope_filled_in_as_a_number(fixed):
    def model(slope, x):
        return F.prelu(x, slope) if fixed else F.leaky_relu(x, slope.item())  # culprit

    return model, (given([0.2]), given([-1.0, 2.0, -0.5]))


def python_maximum_of_items(fixed):
    def loss(a, b):
        worst = (a - b).abs().max() if fixed else max(v.item() for v in (a - b).abs())  # culprit
        return F.mse_loss(a, b) + worst

    return loss, (leaf(5), torch.randn(5))


def interpolated_in_numpy(fixed):
    def lookup(x):
        if fixed:
            return 2 * x + x.sin()
        y = np.interp(x.detach(), [-9, 9], [-18, 18])  # culprit
        return torch.as_tensor(y, dtype=x.dtype) + x.sin()

    return lookup, (leaf(5),)


def straight_through_the_wrong_way_round(fixed):
    def model(x):
        hard = x.round()
        return x.sin() if fixed else hard + (x - hard).detach()  # culprit

    return model, (leaf(5),)


def loss_returned_beside_logits(fixed):
    def model(logits, y):
        loss = F.cross_entropy(logits, y)
        return {"loss": loss if fixed else loss.detach(), "logits": logits * 2}  # culprit

    return model, (leaf(4, 3), torch.randint(3, (4,)))


def forces_read_from_grad(fixed):
    def loss(w, position):
        position = position.clone().requires_grad_()
        energy = (position @ w).tanh().sum()
        if fixed:
            (force,) = torch.autograd.grad(energy, position, create_graph=True)
        else:
            energy.backward(retain_graph=True)  # culprit
            force = position.grad
        return energy.square() + force.square().sum()

    return loss, (leaf(3), torch.randn(4, 3))


def fake_detached_in_the_generator_step(fixed):
    maker, critic = nn.Linear(2, 3), nn.Linear(3, 1)

    def step(z):
        fake = maker(z)
        critic(fake.detach()).mean().backward()
        (-critic(fake if fixed else fake.detach()).mean()).backward()  # culprit

    return step, (torch.randn(4, 2),)


def detached_in_place(fixed):
    def loss(x):
        p = x.softmax(0)
        weight = 1 - p
        if not fixed:
            weight.detach_()  # culprit
        return -(weight * p.log()).sum()

    return loss, (leaf(4),)


def student_detached_in_place_of_the_teacher(fixed):
    student, teacher = nn.Linear(3, 2), nn.Linear(3, 2)
    optimiser = torch.optim.SGD(student.parameters(), 0.1)

    def step(x):
        guess = student(x) if fixed else student(x).detach()  # culprit
        F.mse_loss(guess, teacher(x).detach() if fixed else teacher(x)).backward()
        optimiser.step()

    return step, (torch.randn(4, 3),)


def fake_detached_in_all_three_passes_of_a_gan(fixed):
    maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)

    def step(x):
        fake = maker(x)
        F.softplus(-critic(x)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        F.softplus(-critic(fake if fixed else fake.detach())).mean().backward()  # culprit

    return step, (torch.randn(4, 3),)


def everything_frozen_inside_the_step(fixed):
    layer = nn.Linear(3, 1)

    def loss(x):
        layer.requires_grad_(fixed)  # culprit
        return layer(x).square().mean()

    return loss, (torch.randn(4, 3),)


def small_term_added_as_a_number_under_autocast(fixed):
    def loss(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            out = (x @ w).float()
        size = out.abs().mean() if fixed else out.abs().mean().item()  # culprit
        return out.square().mean() + 0.01 * size

    return loss, (torch.randn(8, 4), leaf(4, 2))


def tiny_term_added_as_a_number(fixed):
    def loss(x, w):
        size = w.square().mean() if fixed else w.square().mean().item()  # culprit
        return (x @ w - 300).square().sum() + size

    return loss, (torch.randn(64, 4), leaf(4, 2))


def gain_is_detached_beside_weight_decay(fixed):
    layer, gain = nn.Linear(4, 1), nn.Parameter(torch.tensor(0.5))

    def loss(x):
        out = layer(x) * (gain if fixed else gain.detach())  # culprit
        return out.square().mean() + 1e-3 * sum(p.square().sum() for p in layer.parameters())

    return loss, (torch.randn(8, 4),)


def generator_steps_on_a_relativistic_loss_of_detached_samples(fixed):
    generator, judge = nn.Linear(4, 4), nn.Linear(4, 1, bias=False)
    optimiser = torch.optim.SGD(generator.parameters(), 0.1)

    def step(real, noise):
        fake = generator(noise)
        lead = judge(real) - judge(fake if fixed else fake.detach())  # culprit
        (nn.functional.softplus(lead).mean() + (fake - real).square().mean()).backward()
        optimiser.step()

    return step, tuple(torch.randn(2, 8, 4))


def learnt_first_state_is_detached(fixed):
    layer, first = nn.GRU(4, 3), nn.Parameter(torch.randn(1, 3))

    def loss(x):
        return layer(x, first if fixed else first.detach())[0].square().mean()  # culprit

    return loss, (torch.randn(8, 4),)


def entropy_is_detached_in_the_actors_loss(fixed):
    actor, temperature = nn.Linear(4, 2), nn.Parameter(torch.zeros(()))

    def loss(x):
        policy = torch.distributions.Normal(0.0, actor(x).exp())
        action = policy.rsample()
        score = policy.log_prob(action).sum(1)
        entropy = temperature.exp() * (score if fixed else score.detach())  # culprit
        return (entropy + action.square().sum(1)).mean()

    return loss, (torch.randn(8, 4),)


def score_is_detached_beside_a_learnt_baseline(fixed):
    actor, baseline = nn.Linear(4, 3), nn.Parameter(torch.zeros(()))

    def loss(x, reward):
        policy = torch.distributions.Categorical(logits=actor(x))
        score = policy.log_prob(policy.sample())
        return -((score if fixed else score.detach()) * (reward - baseline)).mean()  # culprit

    return loss, (torch.randn(8, 4), torch.randn(8))
