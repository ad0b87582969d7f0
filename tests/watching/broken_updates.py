"""More of `broken_loops`: the fault is in the loss scale, the rate, or the update itself."""

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam

from watching.broken_lines import critic, descend
from watching.broken_loops import broken, start
from watching.loop_parts import batches, mlp


def scaled_pass(model, scaler, x, y):
    model.zero_grad()
    scaler.scale(mse_loss(model(x), y)).backward()


@broken("scaled")
def unscaled_by_hand_and_by_the_scaler(fixed):
    (model, opt), scaler = start(), GradScaler("cpu", 1024.0)
    for x, y in batches():
        scaled_pass(model, scaler, x, y)
        for p in () if fixed else model.parameters():
            p.grad.div_(scaler.get_scale())  # here
        scaler.step(opt)
        scaler.update()


@broken("scaled")
def hooks_clamp_the_scaled_gradient(fixed):
    (model, opt), scaler = start(), GradScaler("cpu", 1024.0)
    limit = 1024 if fixed else 1
    for p in model.parameters():
        p.register_hook(lambda grad: grad.clamp(-limit, limit))  # here
    for x, y in batches():
        scaled_pass(model, scaler, x, y)
        scaler.step(opt)
        scaler.update()


@broken("scaled")
def scaler_is_made_for_every_step(fixed):
    (model, opt), kept = start(), GradScaler("cpu", 2.0**22)
    for x, y in batches(40):
        scaler = kept if fixed else GradScaler("cpu", 2.0**22)  # here
        opt.zero_grad()
        scaler.scale(mse_loss(model(x).half().float(), y)).backward()
        scaler.step(opt)
        scaler.update()


@broken("reused")
def generators_turn_steps_the_critic(fixed):
    (actor, first), (judge, second) = start(), critic()
    for x, y in batches():
        descend(second, mse_loss(judge(y), y))
        first.zero_grad()
        judge(actor(x)).mean().backward()
        (first if fixed else second).step()  # here


@broken("stalled")
def rate_dies_across_new_optimisers(fixed):
    model = mlp()
    for epoch in range(14):
        opt = SGD(model.parameters(), lr=0.01 * (0.9 if fixed else 0.1) ** epoch)  # here
        for x, y in batches(3):
            descend(opt, mse_loss(model(x), y))


@broken("stalled")
def loss_is_too_faint_to_move_anything(fixed):
    model = mlp()
    opt = SGD(model.parameters(), lr=0.05)  # here
    for x, y in batches(22):
        descend(opt, mse_loss(model(x), y) * (1 if fixed else 1e-12))


@broken("frozen")
def decay_by_hand_reaches_a_frozen_layer(fixed):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), mlp())
    opt = Adam(model.parameters())
    for x, y in batches():
        opt.zero_grad()
        mse_loss(model(x), y).backward()
        for p in model[fixed:].parameters():
            p.data.mul_(0.999)  # here
        opt.step()


@broken("nonfinite")
def update_by_hand_divides_by_zero(fixed):
    weight = torch.zeros(8, 1, requires_grad=True)
    for count, (x, y) in enumerate(batches(), fixed):
        mse_loss(x @ weight, y).backward()
        with torch.no_grad():
            mean, size = weight.grad / (1 - 0.9**count), weight.grad.abs() / (1 - 0.9**count)
            weight -= 0.01 * mean / (size + 1e-8)  # here
        weight.grad = None


@broken("unapplied")
def counter_overshoots_after_resuming(fixed):
    model, opt = start()
    pending = 0
    for i, (x, y) in enumerate(batches(56)):
        mse_loss(model(x), y).backward()
        pending += 1 if fixed or i != 8 else 5
        if pending == 2:  # here
            opt.step()
            opt.zero_grad()
            pending = 0


@broken("unapplied")
def skipped_spike_stays_in_the_gradient(fixed):
    model, opt = start()
    for i, (x, y) in enumerate(batches(56)):
        mse_loss(model(x), y + 1e5 * (i == 8)).backward()
        if model[2].bias.grad.norm() > 100:
            fixed and opt.zero_grad()
            continue  # here
        opt.step()
        opt.zero_grad()


@broken("omitted")
def groups_miss_the_packed_projection(fixed):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.position = nn.Parameter(torch.randn(8))
            self.attention, self.head = nn.MultiheadAttention(8, 1), nn.Linear(8, 1)

        def forward(self, x):
            x = x + self.position
            return self.head(self.attention(x, x, x)[0])

    model = Net()
    layers = [part for part in model.modules() if isinstance(part, nn.Linear)]
    groups = [{"params": [getattr(part, name) for part in layers]} for name in ("weight", "bias")]
    opt = Adam(model.parameters() if fixed else groups)  # here
    for x, y in batches():
        descend(opt, mse_loss(model(x), y))


@broken("reused")
def clear_is_out_of_phase_with_the_step(fixed):
    model, opt = start()
    for i, (x, y) in enumerate(batches(12)):
        mse_loss(model(x), y).backward()
        opt.step()
        if fixed or i not in (1, 5):
            opt.zero_grad()  # here


@broken("unapplied")
def generators_optimiser_never_steps(fixed):
    (actor, first), (judge, second) = start(), critic()
    for x, y in batches():
        descend(second, mse_loss(judge(y), y))
        first.zero_grad()
        judge(actor(x)).mean().backward()  # here
        fixed and first.step()


@broken("discarded")
def second_optimiser_is_cleared_before_its_step(fixed):
    model = mlp()
    first, second = SGD(model[0].parameters()), SGD(model[2].parameters())
    for x, y in batches():
        descend(first, mse_loss(model(x), y))
        fixed or second.zero_grad()  # here
        second.step()
        second.zero_grad()


@broken("detached")
def one_of_two_losses_is_made_anew(fixed):
    model, opt = start()
    for x, y in batches(16):
        opt.zero_grad()
        mse_loss(model(x), y).backward()
        loss = model(-x).square().mean()
        loss = loss if fixed else torch.tensor(loss.item(), requires_grad=True)  # here
        loss.backward()
        opt.step()


@broken("omitted")
def head_is_left_out_of_a_model_whose_turn_comes_seldom(fixed):
    actor, (judge, second) = mlp(), critic()
    first = SGD((actor if fixed else actor[0]).parameters())  # here
    for x, y in batches(4):
        for _ in range(6):
            descend(second, mse_loss(judge(y), y))
        descend(first, mse_loss(actor(x), y))
    return actor


@broken("clipping")
def generators_turn_clips_the_critic(fixed):
    (actor, first), (judge, second) = start(), critic()
    for x, y in batches(16):
        descend(second, mse_loss(judge(y), y))
        first.zero_grad()
        judge(actor(x)).mean().backward()
        nn.utils.clip_grad_norm_((actor if fixed else judge).parameters(), 0.1)  # here
        first.step()


@broken("starved")
def generator_is_detached_after_the_critics_two_passes(fixed):
    (actor, first), (judge, second) = start(), critic()
    for x, y in batches():
        fake = actor(x)
        second.zero_grad()
        mse_loss(judge(y), y).backward()
        judge(fake.detach()).square().mean().backward()
        second.step()
        descend(first, judge(fake if fixed else fake.detach()).mean())  # here


@broken("discarded")
def second_optimiser_is_cleared_inside_an_accumulation(fixed):
    model = mlp()
    first, second = SGD(model[0].parameters()), SGD(model[2].parameters())
    for number, (x, y) in enumerate(batches(16)):
        fixed or second.zero_grad()  # here
        (mse_loss(model(x), y) / 2).backward()
        if number % 2:
            first.step()
            second.step()
            model.zero_grad()


@broken("nonfinite")
def guard_skips_every_step(fixed):
    model, opt = start()
    for x, _ in batches(8):
        opt.zero_grad()
        (model(x).square() * fixed + fixed).sqrt().mean().backward()  # here
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            opt.step()


@broken("clipping")
def the_critic_is_clipped_for_the_generator_under_a_scaler(fixed):
    (model, first), (judge, second), scaler = start(), critic(), torch.amp.GradScaler("cpu")
    for x, y in batches(16):
        second.zero_grad()
        scaler.scale(mse_loss(judge(y), y)).backward()
        scaler.step(second)
        first.zero_grad()
        scaler.scale(mse_loss(judge(model(x)), y)).backward()
        scaler.unscale_(first)
        nn.utils.clip_grad_norm_((model if fixed else judge).parameters(), 0.1)  # here
        scaler.step(first)
        scaler.update()


@broken("nonfinite")
def root_of_zero_with_gradients_that_are_handed_over(fixed):
    model, opt = start()
    for number, (x, y) in enumerate(batches(12)):
        error = (model(x) - y) * (number != 9)
        loss = (error.square().sum() + 1e-8 * fixed).sqrt()  # here
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        error.square().mean().log10()  # a metric, which is inf as well
        opt.step()


@broken("discarded")
def accumulation_is_cleared_one_batch_late(fixed):
    model, opt = start()
    for number, (x, y) in enumerate(batches(24)):
        (mse_loss(model(x), y) / 4).backward()
        if number % 4 == 3:
            opt.step()
        if number % 4 == (3 if fixed else 0):
            opt.zero_grad()  # here
