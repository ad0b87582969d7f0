"""More of `healthy_loops`: the run is cut short, or it drops a batch on purpose."""

import copy

import torch
from torch.nn.functional import mse_loss
from torch.optim import SGD, lr_scheduler

from watching.broken_lines import critic, descend
from watching.broken_loops import start
from watching.loop_parts import batches, fit, mlp


def stopped_in_the_first_epoch_of_a_warm_up():
    model, opt = start()
    schedule = lr_scheduler.LinearLR(opt, 1e-9)
    for _ in range(3):
        for number, (x, y) in enumerate(batches(100)):
            descend(opt, mse_loss(model(x), y))
            if number == 20:
                return
        schedule.step()


def stopped_in_the_first_accumulation():
    (model, opt), period = start(), 16
    for number, (x, y) in enumerate(batches(8), 1):
        (mse_loss(model(x), y) / period).backward()
        if number % period == 0:
            opt.step()
            opt.zero_grad()


def stopped_before_the_backbone_joins():
    model = mlp()
    backbone, head = SGD(model[0].parameters()), SGD(model[2].parameters())
    for number, (x, y) in enumerate(batches()):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        head.step()
        if number >= 1000:
            backbone.step()


def stopped_before_the_second_task_begins():
    (model, first), (head, second) = start(), critic()
    for number, (x, y) in enumerate(batches()):
        loss = mse_loss(model(x), y)
        if number >= 1000:
            loss = loss + mse_loss(head(y), y)
        second.zero_grad()
        descend(first, loss)
        second.step()


def stopped_before_the_critic_has_any_weight():
    (model, first), (judge, second) = start(), critic()
    for number, (x, y) in enumerate(batches()):
        descend(first, mse_loss(model(x), y))
        weight = float(number >= 1000)
        descend(second, weight * mse_loss(judge(y), y))


def an_accumulation_is_dropped_after_an_error():
    model, opt = start()
    for number, (x, y) in enumerate(batches(32), 1):
        try:
            (mse_loss(model(x[:, :4] if number in (10, 22) else x), y) / 4).backward()
        except RuntimeError:
            opt.zero_grad()
            continue
        if number % 4 == 0:
            opt.step()
            opt.zero_grad()


def the_last_batch_is_skipped():
    model, opt = start()
    for number, (x, y) in enumerate(batches(8), 1):
        loss = mse_loss(model(x), y * (torch.nan if number == 8 else 1))
        if not loss.isfinite():
            continue
        descend(opt, loss)


def six_batches_running_have_no_labels():
    model, opt = start()
    for number, (x, y) in enumerate(batches(12)):
        empty = 3 <= number < 9
        descend(opt, torch.tensor(0.0, requires_grad=True) if empty else mse_loss(model(x), y))


def a_search_for_the_rate_comes_first():
    model, opt = start(lr=3e-4)
    saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
    for power in range(-5, 2):
        opt.param_groups[0]["lr"] = 10.0**power
        fit(model, opt, 1)
    model.load_state_dict(saved[0])
    opt.load_state_dict(saved[1])
    fit(model, opt, 40)


def six_batches_running_are_skipped():
    model, opt = start()
    for number, (x, y) in enumerate(batches(24)):
        loss = mse_loss(model(x), y * (torch.inf if 8 <= number < 14 else 1))
        opt.zero_grad()
        loss.backward()
        if loss.isfinite():
            opt.step()


def an_update_by_hand_skips_a_batch():
    weight = torch.zeros(8, 1, requires_grad=True)
    for number, (x, y) in enumerate(batches(12)):
        mse_loss(x @ weight, y * (torch.nan if number in (5, 6) else 1)).backward()
        with torch.no_grad():
            if weight.grad.isfinite().all():
                weight -= 0.05 * weight.grad
        weight.grad = None


def a_search_for_the_rate_begins_very_low():
    model, opt = start(lr=1e-10)
    for _ in range(11):
        fit(model, opt, 12)
        opt.param_groups[0]["lr"] *= 7
