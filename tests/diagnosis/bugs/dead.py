import torch
import torch.nn.functional as F
from torch import nn

from diagnosis.bugs import given, leaf


def scale_starts_outside_its_clamp(fixed):
    """HazyResearch/HypHC#7"""

    def embed(x, scale):
        return F.normalize(x, dim=1) * scale.clamp_min(1e-2).clamp_max(0.999)  # culprit

    return embed, (leaf(3, 2), nn.Parameter(torch.tensor([0.1 if fixed else 1e-3])))


def both_layers_start_at_zero(fixed):
    """yz93/LAVT-RIS#25"""
    net = nn.Sequential(nn.Linear(3, 3, bias=False), nn.ReLU(), nn.Linear(3, 3, bias=False))
    for layer in net[2:] if fixed else net[::2]:
        nn.init.zeros_(layer.weight)
    return net, (torch.randn(4, 3),)


def attention_over_the_batch_of_one(fixed):
    """PetrochukM/PyTorch-NLP#2"""

    def attend(query, keys):
        return (query @ keys.T).softmax(-1 if fixed else 0) @ keys  # culprit

    return attend, (leaf(1, 3), torch.randn(4, 3))


def softmax_of_two_equal_branches(fixed):
    """suvojit-0x55aa/A2S2K-ResNet#4"""

    def weights(z, w):
        pair = torch.stack([z @ w, z @ (w.flip(0) if fixed else w)], 1)
        return pair.softmax(1)  # culprit

    return weights, (torch.randn(2, 3), leaf(3, 3))


def layer_norm_of_one_feature(fixed):
    """pytorch/pytorch#188375"""

    def model(x, w):
        return x @ w if fixed else F.layer_norm(x @ w, (1,))  # culprit

    return model, (torch.randn(4, 3), leaf(3, 1))


def probability_clipped_before_the_log(fixed):
    """AITIAL/OpenWhiz#50"""

    def loss(logits):
        if fixed:
            return -logits.log_softmax(1)[:, 0].mean()
        return -logits.softmax(1)[:, 0].clamp(min=1e-7).log().mean()  # culprit

    return loss, (given([[0.0, 25.0], [-3.0, 20.0]]),)


def both_low_rank_factors_start_at_zero(fixed):
    def model(x, a, b):
        return x + x @ a @ b

    a = leaf(3, 2) if fixed else torch.zeros(3, 2, requires_grad=True)
    return model, (torch.randn(4, 3), a, torch.zeros(2, 3, requires_grad=True))


def cross_entropy_of_one_logit(fixed):
    def loss(x, w):
        if fixed:
            return F.softplus(-x @ w).mean()
        return F.cross_entropy(x @ w, torch.zeros(4, dtype=torch.long))  # culprit

    return loss, (torch.randn(4, 3), leaf(3, 1))


def relu_on_a_negative_output(fixed):
    layer = nn.Linear(3, 1)
    nn.init.constant_(layer.bias, -5)

    def loss(x):
        price = (F.softplus if fixed else F.relu)(layer(x))  # culprit
        return (price - 1).square().mean()

    return loss, (torch.rand(4, 3),)


def sigmoid_of_raw_pixels(fixed):
    def model(pixels, w):
        return torch.sigmoid(pixels / (255 if fixed else 1) @ w)  # culprit

    return model, (200 + torch.rand(3, 2), given([[-0.1], [-0.05]]))


def soft_argmax_too_sharp(fixed):
    def position(heat):
        weights = (heat * (1 if fixed else 1e4)).softmax(0)  # culprit
        return (weights * torch.arange(4)).sum()

    return position, (given([0.1, 0.7, 0.3, 0.2]),)


def kernel_far_from_every_centre(fixed):
    def features(x, centres):
        distance = torch.cdist(x, centres) ** 2
        return torch.exp(-distance / (1e4 if fixed else 1))  # culprit

    return features, (50 + torch.randn(4, 2), leaf(3, 2))


def mean_of_a_softmax(fixed):
    def loss(logits):
        p = logits.softmax(1)  # culprit
        return (p.square() if fixed else p).mean()

    return loss, (leaf(3, 4),)


def penalty_on_a_unit_vector(fixed):
    def loss(x):
        return (x if fixed else F.normalize(x, dim=1)).norm(dim=1).mean()  # culprit

    return loss, (leaf(3, 4),)


def compared_with_itself(fixed):
    def loss(x, y):
        return F.mse_loss(x.tanh(), y if fixed else x.tanh())  # culprit

    return loss, (leaf(4), torch.randn(4))


def weight_rounded_down_to_zero(fixed):
    def loss(main, extra):
        weight = 1 / 2 if fixed else 1 // 2
        return main.square().sum() + weight * extra.square().sum()  # culprit

    return loss, (leaf(3), leaf(3))


def noise_scale_squared_from_zero(fixed):
    def model(x, sigma):
        return x + sigma**2 * torch.randn(6)  # culprit

    return model, (leaf(6), nn.Parameter(torch.tensor(0.1 if fixed else 0.0)))


def sequence_and_batch_swapped(fixed):
    rnn = nn.GRU(2, 3, batch_first=fixed)

    def model(x):
        return rnn(x)[0]  # culprit

    return model, (torch.randn(1, 5, 2),)


def prompt_sliced_away(fixed):
    def model(prompt, x):
        joined = torch.cat([x, prompt])
        kept = joined[-4:] if fixed else joined[:4]  # culprit
        return kept.cumsum(0)

    return model, (leaf(2, 3), leaf(4, 3))


def loss_underflows_in_half(fixed):
    def loss(x):
        return (x.float() * (1e-2 if fixed else 1e-9)).sum()  # culprit

    return loss, (leaf(4, dtype=torch.float16),)


def twenty_sigmoid_layers(fixed):
    def model(x, weights):
        for w in weights:
            x = x + (x @ w).sigmoid() if fixed else (x @ w).sigmoid()  # culprit
        return x

    return model, (
        torch.randn(2, 3),
        [(0.1 * torch.randn(3, 3)).requires_grad_() for _ in range(20)],
    )


def instance_norm_then_average(fixed):
    def model(x, w):
        h = F.instance_norm(w * x)  # culprit
        return h[..., 0] if fixed else h.mean(-1)

    return model, (torch.randn(2, 3, 5), leaf(5))


def curvature_of_a_relu_network(fixed):
    def loss(x, a, b):
        x = x.clone().requires_grad_()
        hidden = (torch.tanh if fixed else torch.relu)(x @ a)  # culprit
        (slope,) = torch.autograd.grad((hidden @ b).sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curve - 1).square().mean()

    return loss, (torch.randn(5, 1), leaf(1, 4), leaf(4, 1))


def everything_dropped(fixed):
    def model(x):
        return F.dropout(x, 0.1 if fixed else 1.0)  # culprit

    return model, (leaf(8),)


def centred_along_a_dimension_of_one(fixed):
    def duel(value, advantage):
        return value + advantage - advantage.mean(2 if fixed else 1, True)  # culprit

    return duel, (leaf(2, 1, 1), leaf(2, 1, 3))


def cosine_along_a_dimension_of_one(fixed):
    def loss(a, b):
        return F.cosine_similarity(a, b, dim=1 if fixed else 0).mean()  # culprit

    return loss, (leaf(1, 4), torch.randn(1, 4))


def bounds_of_a_clamp_swapped(fixed):
    def model(x):
        return x.clamp(*((-3, 3) if fixed else (3, -3)))  # culprit

    return model, (leaf(4),)


def mask_of_the_wrong_sense(fixed):
    def loss(x, padding):
        return (x.square() * (~padding if fixed else padding)).sum()  # culprit

    return loss, (leaf(4), torch.zeros(4, dtype=torch.bool))


def offset_before_a_softmax(fixed):
    def model(logits, offset):
        return (logits * offset if fixed else logits + offset).softmax(1)  # culprit

    return model, (leaf(3, 4), given(0.7))


def absolute_value_of_a_zero_gate(fixed):
    def loss(x, gate):
        return (x * gate.abs() - x).square().mean()  # culprit

    return loss, (torch.randn(5), nn.Parameter(torch.tensor(0.1 if fixed else 0.0)))


def first_token_under_a_causal_mask(fixed):
    def classify(x, query):
        scores = (x @ query @ x.T).masked_fill(torch.ones(3, 3).triu(1).bool(), -torch.inf)
        return (scores.softmax(1) @ x)[-1 if fixed else 0]  # culprit

    return classify, (torch.randn(3, 2), leaf(2, 2))


def product_of_many_probabilities(fixed):
    def likelihood(logits):
        p = logits.sigmoid()
        return p.log().sum() if fixed else (p.prod() + 1e-12).log()  # culprit

    return likelihood, (leaf(300),)


def overwritten_before_use(fixed):
    def model(x, y):
        out = x * 2
        out[: 2 if fixed else 4] = y  # culprit
        return out

    return model, (leaf(4), leaf(1))


def last_step_of_a_bidirectional_network(fixed):
    rnn = nn.GRU(4, 3, bidirectional=True)

    def summarise(x):
        states, final = rnn(x)
        return final if fixed else states[-1]  # culprit

    return summarise, (torch.randn(5, 2, 4),)


def single_expert_hidden_by_the_balance_term(fixed):
    """davidmrau/mixture-of-experts#27"""
    gate, experts = nn.Linear(4, 4, bias=False), nn.Parameter(torch.randn(4, 4, 4))

    def loss(x):
        scores = gate(x)
        best, chosen = scores.topk(2 if fixed else 1)
        share = best.softmax(1)  # culprit
        out = torch.einsum("ti,tkio,tk->to", x, experts[chosen], share)
        return out.square().mean() + 0.01 * scores.softmax(1).sum(0).var()

    return loss, (torch.randn(16, 4),)


def flat_clamp_hidden_by_weight_decay(fixed):
    layer = nn.Linear(4, 1)
    nn.init.constant_(layer.bias, 0.1 if fixed else 30)

    def loss(x):
        spread = layer(x).clamp(-5, 2)  # culprit
        decay = sum(p.square().sum() for p in layer.parameters())
        return (x[:, :1].square() / spread.exp() + spread).mean() + 1e-3 * decay

    return loss, (torch.randn(8, 4),)


def penalty_on_the_length_of_a_unit_vector(fixed):
    layer = nn.Linear(4, 3)

    def loss(x):
        raw = layer(x)
        unit = nn.functional.normalize(raw)  # culprit
        return unit[:, 0].mean() + 0.1 * (raw if fixed else unit).norm(dim=1).mean()

    return loss, (torch.randn(8, 4),)


def penalty_is_weighted_by_zero(fixed):
    layer, head = nn.Linear(4, 1), nn.Linear(4, 1)

    def loss(x):
        return layer(x).square().mean() + float(fixed) * head(x).square().sum()  # culprit

    return loss, (torch.randn(8, 4),)


def floor_for_a_probability_is_put_under_its_logarithm(fixed):
    layer = nn.Linear(4, 3)

    def loss(x):
        logs = layer(x).log_softmax(1)
        floored = logs.clamp(min=-20 if fixed else 1e-8)  # culprit
        return -logs[:, 0].mean() + 0.1 * -floored.mean()

    return loss, (torch.randn(8, 4),)


def a_view_is_compared_with_itself(fixed):
    layer = nn.Linear(4, 3)

    def loss(x, other):
        first, second = layer(x), layer(other)
        apart = nn.functional.mse_loss(first, second if fixed else first)  # culprit
        return first.logsumexp(1).mean() + 0.5 * apart

    return loss, (torch.randn(8, 4), torch.randn(8, 4))


def a_view_is_subtracted_from_itself(fixed):
    layer = nn.Linear(4, 3)

    def loss(x, other):
        first, second = layer(x), layer(other)
        gap = first - (second if fixed else first)  # culprit
        return first.logsumexp(1).mean() + gap.square().mean()

    return loss, (torch.randn(8, 4), torch.randn(8, 4))
