"""Whole models and optimisers."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fusepass


def hand_written_bce(weight, x, target):
    p = torch.sigmoid((x * weight).sum(-1))
    return -(target * torch.log(p) + (1 - target) * torch.log(1 - p)).mean()


def final_loss(loss_fn, device):
    torch.manual_seed(0)
    x = torch.randn(64, 16, device=device) * 5
    target, weight = (x[:, 0] > 0).float(), torch.zeros(16, device=device, requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=0.5)
    for _ in range(150):
        optimiser.zero_grad()
        loss = loss_fn(weight, x, target)
        loss.backward()
        optimiser.step()
    return loss


def test_a_model_that_goes_to_nan_converges(device):
    assert final_loss(hand_written_bce, device).isnan()
    assert final_loss(torch.compile(hand_written_bce), device).isnan()
    assert final_loss(torch.compile(hand_written_bce, backend=fusepass.backend), device) < 0.01


def test_grad_scaler_still_skips_a_step_that_overflowed(device):
    @torch.compile(backend=fusepass.backend)
    def loss(weight):
        h = weight.half()
        return torch.where(h > 0, h * h.log(), 0).float().sum()

    weight = torch.tensor([0.0, 8.0] * 20, device=device, requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=0.1)
    for scale, steps in [(2.0**127, False), (2.0**4, True)]:
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimiser.zero_grad()
        scaler.scale(loss(weight)).backward()
        scaler.step(optimiser)
        assert bool(weight[1] < 8) == steps and weight[0] == 0


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
        )
        self.head = nn.Linear(8, 10)

    def forward(self, x, checkpointed):
        out = (
            checkpoint(self.body[3], self.body[:3](x), use_reentrant=False)
            if checkpointed
            else self.body(x)
        )
        out += x
        p = self.head(out.relu().mean((2, 3))).to(x.dtype).softmax(-1)
        return -(p * p.log()).sum(-1).mean()


@pytest.mark.early
@pytest.mark.long
@pytest.mark.parametrize("everything", [False, True], ids=["plain", "autocast-checkpoint-dynamic"])
def test_a_residual_network_matches_float64_and_stock_inductor(everything):
    model, x = Residual(), torch.randn(4, 8, 6, 6)
    results, breaks = [], []
    for backend in ("inductor", "fusepass"):
        counters.clear()
        with torch.autocast("cpu", torch.bfloat16, enabled=everything):
            loss = torch.compile(model, backend=backend, dynamic=everything)(x, everything)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        breaks.append(sum(counters["graph_break"].values()))
    unit = 2**-7 if everything else 1e-5
    for stock, ours in zip(*results, strict=True):
        assert (ours - stock).abs().max() <= unit * stock.abs().max()
    assert breaks[1] <= breaks[0]

    # Stock may be wrong too. Eager's distance from float64 says what rounding can explain.
    def uncompiled(model, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=everything):
            loss = model(x, False)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    exact = uncompiled(copy.deepcopy(model).double(), x.double())
    for ours, eager, truth in zip(results[1], uncompiled(model, x), exact, strict=True):
        allowed = 2 * (eager - truth).abs().max() + unit * truth.abs().max()
        assert (ours - truth).abs().max() <= allowed
