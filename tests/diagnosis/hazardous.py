"""Programs that work on their batch and fail on one like it, unless they are `guarded`.

Each returns a function and its arguments. The line to blame ends in "# hazard: WORDS", and the
hazard's message must hold those words.
"""

import torch
import torch.nn.functional as F
from torch import nn


def leaf(tensor):
    return tensor.requires_grad_()


def sobel_edges(guarded):
    net = nn.Conv2d(1, 1, 3, padding=1)
    kernel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])[None, None]

    def edges(image):
        squared = F.conv2d(image, kernel) ** 2 + F.conv2d(image, kernel.mT) ** 2
        return torch.sqrt(squared + 1e-8 * guarded)  # hazard: patch

    return lambda x, y: F.mse_loss(edges(net(x)), edges(y)), tuple(torch.rand(2, 2, 1, 12, 12))


def learnable_exponent(guarded):
    alpha = nn.Parameter(torch.zeros(6, 1))

    def front(spectra):
        logs = torch.log(spectra + 1e-6 * guarded)  # hazard: spectra[0, 0, 0] set to 0
        return torch.exp(torch.sigmoid(alpha) * logs)

    return front, (torch.rand(2, 6, 9) + 0.1,)


def exponent_after_filters(guarded):
    alpha, filters = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.rand(6, 4))

    def front(spectra):
        bands = spectra @ filters + 1e-6 * guarded
        return bands ** torch.sigmoid(alpha)  # hazard: silence

    return front, (torch.randn(2, 9, 6) ** 2,)


def root_mean_square_error(guarded):
    def loss(output, target):
        return (F.mse_loss(output, target) + 1e-8 * guarded).sqrt()  # hazard: two equal arguments

    return loss, (leaf(torch.randn(8, 3)), torch.randn(8, 3))


def pairwise_distances(guarded):
    net = nn.Linear(5, 4)

    def spread(points):
        z = net(points)
        squared = (z[:, None] - z).square().sum(-1) + torch.eye(len(z))
        return squared.clamp_min(1e-12 * guarded).sqrt().mean()  # hazard: two equal rows

    return spread, (torch.randn(6, 5),)


def standardised_rows(guarded):
    net = nn.Linear(8, 2)

    def forward(x):
        centred = x - x.mean(1, keepdim=True)
        return net(centred / (x.std(1, keepdim=True) + 1e-5 * guarded))  # hazard: a constant row

    return forward, (torch.randn(4, 8) + 10,)


def angle_between_directions(guarded):
    def angle(a, b):
        limit = 1 - 1e-6 * guarded
        return torch.acos((a * b).sum(-1).clamp(-limit, limit)).mean()  # hazard: acos received

    a, b = F.normalize(torch.randn(2, 8, 3), dim=-1)
    return angle, (leaf(a.clone()), b)


def masked_mean(guarded):
    net = nn.Linear(3, 3)

    def pool(x, mask):
        count = mask.sum(1, keepdim=True).clamp(min=int(guarded))
        return (net(x) * mask[..., None]).sum(1) / count  # hazard: mask[0] set to 0

    return pool, (torch.randn(4, 5, 3), torch.ones(4, 5))


def attention_over_padding(guarded):
    net = nn.Linear(4, 4)

    def attend(x, keep):
        fill = -1e9 if guarded else -torch.inf
        scores = (net(x) @ x.mT).masked_fill(~keep[:, None], fill)  # hazard: keep[0] set to False
        return scores.softmax(-1) @ x

    return attend, (torch.randn(2, 5, 4), torch.arange(5) < torch.tensor([[5], [3]]))


def mean_over_one_class(guarded):
    net = nn.Linear(4, 1)

    def loss(x, labels):
        chosen = net(x)[labels == 1]
        return chosen.sum() if guarded else chosen.mean()  # hazard: empty

    return loss, (torch.randn(6, 4), torch.tensor([0, 1, 1, 0, 1, 0]))


def count_taken_as_a_number(guarded):
    net = nn.Linear(4, 1)

    def loss(x, valid):
        count = max(valid.sum().item(), int(guarded))
        return (net(x)[:, 0] * valid).sum() / count  # hazard: all of valid

    return loss, (torch.randn(6, 4), torch.tensor([0, 1, 1, 0, 1, 0]).bool())


def every_pixel_ignored(guarded):
    net = nn.Conv2d(1, 3, 1)

    def loss(x, labels):
        how = {"ignore_index": 255, "reduction": "sum" if guarded else "mean"}
        return F.cross_entropy(net(x), labels, **how)  # hazard: 255 (every label ignored)

    return loss, (torch.rand(2, 1, 4, 4), torch.randint(3, (2, 4, 4)))


def entropy_of_probabilities(guarded):
    def entropy(p):
        return -(p * (p + 1e-9 * guarded).log()).sum()  # hazard: p[0] made one-hot

    return entropy, (leaf(torch.randn(4, 5).softmax(1)),)


def probability_at_its_end(guarded):
    def loss(p):
        return -torch.log(1 + (1e-6 if guarded else 1e-9) - p).mean()  # hazard: top of its range

    return loss, (leaf(torch.linspace(0.1, 0.9, 8)[torch.randperm(8)]),)


def squashed_action(guarded):
    def correction(u):
        return torch.log(1 - u.tanh() ** 2 + 1e-6 * guarded).sum()  # hazard: a confident score

    return correction, (leaf(torch.randn(8, 4)),)


def soft_dice(guarded):
    def loss(p, mask):
        total = p.sum((1, 2, 3)) + mask.sum((1, 2, 3)) + guarded
        return (2 * (p * mask).sum((1, 2, 3)) / total).mean()  # hazard: and mask[0]

    return loss, (leaf(torch.rand(2, 1, 5, 5)), (torch.rand(2, 1, 5, 5) > 0.5).float())


def prediction_below_zero(guarded):
    net = nn.Linear(20, 1)
    nn.init.constant_(net.bias, 1.0)
    net.weight.data = torch.tensor([[0.15, -0.15] * 10])

    def loss(x):
        rate = F.softplus(net(x)) if guarded else net(x)
        return rate.log().mean()  # hazard: moved within

    return loss, (torch.rand(4, 20),)


def exponential_overflows(guarded):
    weights = nn.Parameter(torch.tensor([1.0, -1.0] * 32))

    def loss(x):
        scores = 5 * x @ weights
        return scores.logsumexp(0) if guarded else scores.exp().mean()  # hazard: overflowed

    return loss, (torch.rand(4, 64),)


def normalised_in_float16(guarded):
    def direction(x):
        return F.normalize(x, eps=1e-2 if guarded else 1e-12)  # hazard: an all-zero row

    return direction, (leaf(torch.randn(3, 4).half()),)


def eigenvectors_of_a_covariance(guarded):
    def loss(covariance):
        values, vectors = torch.linalg.eigh(covariance)  # hazard: equal eigenvalues
        return values.log().sum() if guarded else vectors[:, 0].pow(4).sum()

    factor = torch.randn(3, 8)
    return loss, (leaf(factor @ factor.T),)


def node_without_edges(guarded):
    net = nn.Linear(2, 2)

    def convolve(x, adjacency):
        linked = adjacency + guarded * torch.eye(5)
        return linked @ net(x) / linked.sum(1, keepdim=True)  # hazard: a node with no edges

    edges = torch.eye(5)[[1, 0, 0, 4, 2]]
    return convolve, (torch.randn(5, 2), torch.maximum(edges, edges.T))


def compressed_spectrum(guarded):
    def loudness(wave):
        spectrum = torch.fft.rfft(wave).abs() + 1e-8 * guarded
        return spectrum.pow(0.3).mean()  # hazard: wave[0] set to 0

    return loudness, (leaf(torch.randn(2, 32)),)


def spread_of_one_step(guarded):
    net = nn.Linear(2, 2)

    def pool(x, lengths):
        rows, correction = zip(net(x), lengths, strict=True), int(not guarded)
        return sum(row[:n].var(0, correction=correction) for row, n in rows)  # hazard: set to 1

    return pool, (torch.randn(3, 6, 2), torch.tensor([6, 3, 4]))


def hand_written_root(guarded):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := (x + 1e-6 * guarded).sqrt())
            return root

        @staticmethod
        def backward(ctx, grad):
            return grad / (2 * ctx.saved_tensors[0])  # hazard: divides by 0

    return Root.apply, (leaf(torch.rand(4, 4).double() * 0.8 + 0.1),)


def label_without_a_partner(guarded):
    def loss(z, labels):
        partners = (labels[:, None] == labels).float() - torch.eye(8)
        count = partners.sum(1).clamp(min=int(guarded))
        return ((z @ z.T * partners).sum(1) / count).mean()  # hazard: a class of one

    return loss, (leaf(torch.randn(8, 3)), torch.arange(8) // 2)


def batch_without_a_pair(guarded):
    def loss(z, labels):
        pairs = (labels[:, None] == labels).float() - torch.eye(6)
        return (z @ z.T * pairs).sum() / (pairs.sum() + guarded)  # hazard: no two of one class

    return loss, (leaf(torch.randn(6, 3)), torch.tensor([3, 7, 3, 1, 0, 7]))


def distance_between_places(guarded):
    def error(guess, place):
        return ((guess - place).square().sum(1) + 1e-9 * guarded).sqrt()  # hazard: equal arguments

    guess, place = torch.tensor([40.0, 116.0]) + torch.randn(2, 16, 2) / 10
    return error, (leaf(guess.clone()), place)


def focal_loss_with_a_root(guarded):
    def loss(logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        return (1 - (-each).exp() + 1e-6 * guarded) ** 0.5 * each  # hazard: a confident score

    return loss, (leaf(torch.randn(4, 5)), torch.tensor([3, 1, 4, 2]))


def angle_between_rotations(guarded):
    def angle(a, b):
        cosine = ((a * b).sum((1, 2)) - 1) / 2 * (1 - 1e-4 * guarded)
        return cosine.acos()  # hazard: acos received 1

    skew = torch.randn(2, 2, 3, 3)
    a, b = torch.linalg.matrix_exp(skew - skew.mT)
    return angle, (leaf(a.clone()), b)


def padded_queries(guarded):
    net = nn.Linear(2, 2)

    def attend(x, lengths):
        real = torch.arange(5) < lengths[:, None]
        keep = real[:, None] & (real[..., None] | guarded)
        return (net(x) @ x.mT).masked_fill(~keep, -torch.inf).softmax(-1)  # hazard: set to 1

    return attend, (torch.randn(3, 5, 2), torch.tensor([5, 5, 5]))


def sorted_grid(guarded):
    def curve(t):
        return (t + 1e-6 * guarded).sqrt()  # hazard: t[0] set to 0

    return curve, (leaf(torch.linspace(0.1, 0.9, 9)),)


def angle_between_two_bones(guarded):
    def angle(joints):
        upper, lower = F.normalize(joints.diff(dim=1), dim=-1).unbind(1)
        cosine = (upper * lower).sum(1) * (1 - 1e-4 * guarded)
        return cosine.acos().mean()  # hazard: on the line

    return angle, (leaf(torch.randn(4, 3, 3)),)


def epsilon_is_lost_in_float16(guarded):
    def direction(x):
        length = x.norm(dim=1, keepdim=True) + (1e-2 if guarded else 1e-12)
        return x / length  # hazard: 1e-12 is 0 in float16

    return direction, (leaf(torch.randn(3, 4).half()),)
