"""`fusepass.watch()` stops a step before it is applied, and names the line marked `# origin`."""

import copy
import inspect
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import NAN
from small_models import Model, batch, cross_entropy, deferred, is_deferred
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import fusepass

CASES = []


def case(*words, phase="forward", step=None):
    def register(script):
        CASES.append(pytest.param(script, words, phase, step, id=script.__name__))
        return script

    return register


def marked(fn):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if line.endswith("# origin\n"))


def train(model, loss_at, steps=6, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


@case("0 / 0", step=4)
def equal_rewards(model):
    def loss(step):
        rewards = torch.ones(8) if step == 4 else torch.randn(8)
        advantages = (rewards - rewards.mean()) / rewards.std()  # origin
        return (model(torch.randn(8, 4))[:, 0] * advantages).mean()

    train(model, loss)


@case("log(-1)", step=3)
def no_module_and_no_optimizer(model):
    w, x = model.weight, torch.rand(8, 4)
    for step in range(1, 6):
        y = (x @ w.T).square() + torch.log(torch.tensor(2.0 - step + (step == 2)))  # origin
        (y * y).mean().backward()
        with torch.no_grad():
            w -= 0.01 * w.grad
            w.grad.zero_()


@case("sqrt", phase="backward", step=2)
def autograd_grad_and_data(model):
    for step in range(1, 4):
        loss = (model(torch.rand(8, 4)).square() * (step != 2)).sqrt().sum()  # origin
        for p, g in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):  # noqa: B905
            p.data.sub_(0.01 * g)


def distance(a, b):
    return (a - b).square().sum(-1).sqrt().mean()  # origin


@case("--compile test_failures:distance", "by hand: return torch.where(", phase="backward", step=3)
def accumulation(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        for micro in range(8):
            x = torch.randn(8, 4)
            distance(model(x), model(x + ((step, micro) != (3, 1)))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


accumulation.marked_in = distance


@case("0 / 0")
def after_dropout(model):
    def loss(step):
        kept = F.dropout(model(torch.randn(4, 4)), 0.5)
        return (kept / kept.abs().sum(-1, keepdim=True))[:, 0].sum()  # origin

    train(model, loss, 40)


def in_a_checkpoint(model, is_reentrant):
    def block(h, step):
        return model(F.dropout(h, 0.1) + (h * 0 + 3 - step).sqrt().detach())  # origin

    def loss(step):
        x = torch.randn(8, 4, requires_grad=True)
        return checkpoint(block, x, step, use_reentrant=is_reentrant).square().mean()

    train(model, loss)


for kind in (False, True):
    case("sqrt(-1)", step=4)(lambda model, kind=kind: in_a_checkpoint(model, kind))
    CASES[-1].values[0].marked_in = in_a_checkpoint


@case("log(-", step=3)
def an_input_that_is_changed_in_place(model):
    x = torch.empty(8, 4)

    def loss(step):
        x.copy_(torch.rand(8, 4) + 2.5 - step)
        x.log_()  # origin
        x[:, 0] = 1
        return model(x).square().mean()

    train(model, loss)


@case("exp(", "overflows")
def state_that_is_carried(model):
    class Cell(nn.Module):
        h = torch.ones(8, 4)

        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            y = model(x + self.h.detach().sin())
            self.h = (self.h.detach() + self.calls + 0 * y.sum()).exp()  # origin
            return y

    cell = Cell()
    train(model, lambda step: cell(torch.randn(8, 4)).square().mean())


@case("sqrt", phase="backward", step=3)
def a_generator_behind_a_discriminator_s_step(model):
    critic = nn.Linear(3, 1)
    for_model, for_critic = (torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, critic))
    for step in range(1, 5):
        fake = (model(torch.randn(8, 4)).square() * (step != 3)).sqrt()  # origin
        for_critic.zero_grad()
        critic(torch.rand(8, 3)).mean().backward()
        (-critic(fake.detach())).mean().backward()
        for_critic.step()
        for_model.zero_grad()
        critic(fake).mean().backward()
        for_model.step()


@case("sqrt", phase="backward", step=2)
def the_second_of_two_optimizers(model):
    first, second = (torch.optim.SGD([p], lr=0.01) for p in model.parameters())
    for step in range(1, 4):
        edge = (model.bias.square() * (step != 2)).sqrt()  # origin
        (F.linear(torch.rand(8, 4), model.weight).square().sum() + edge.sum()).backward()
        first.step(), second.step()
        model.zero_grad()


@case("in the gradient of sqrt", phase="backward", step=2)
def a_gradient_inside_the_loss(model):
    def loss(step):
        x = (torch.rand(8, 4) * (step != 2)).requires_grad_()
        energy = model(x.square().sqrt()).sum()  # origin
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return force.square().mean()

    train(model, loss)


@case("x came in with NaN in 1 of 32 elements, first at [1, 2]", step=6)
def in_a_batch(model):
    features = torch.randn(64, 4)
    features[41, 2] = NAN
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for (x,) in DataLoader(TensorDataset(features), batch_size=8):
        model(x).sum().backward()  # origin
        optimizer.step()


@case("features came in with NaN", "[41, 2]", "put it at [1, 2]")
def in_a_batch_that_is_picked_by_hand(model):
    features = torch.randn(64, 4)
    features.numpy()[41, 2] = NAN

    def loss(step):
        x = features[torch.arange(8) + 8 * step]
        return model(x).sum()  # origin

    train(model, loss)


@case("the argument 'input' of Linear came in with -inf")
def minus_infinity_in_the_data(model):
    def loss(step):
        x = torch.from_numpy(torch.rand(8, 4).mul(step != 3).log().numpy())
        return model(x).square().sum()  # origin

    train(model, loss)


@case("log(0)", step=2)
def from_memory_that_numpy_refills(model):
    values, rows = torch.ones(8, 4).numpy(), torch.arange(4).numpy()

    def loss(step):
        values[:], rows[:] = 2, range(4)
        values[3, 0] = step != 2
        x = torch.from_numpy(values)
        logs = torch.as_tensor(x[rows].log(), dtype=torch.float64)  # origin
        found = model(copy.deepcopy(logs).float() * x[:4].sqrt()).square().sum()
        values[:], rows[:] = -1, 7
        return found

    train(model, loss)


@case("model.weight holds", phase="optimizer", step=2)
def in_an_update_by_hand(model):
    for step in range(1, 5):
        model(torch.rand(8, 4)).square().sum().backward()
        model.weight.data -= model.weight.grad / (step - 2)  # origin


@case("log(-", step=3)
def behind_an_embedding_that_rescales_itself(_):
    table = nn.Embedding(9, 4, padding_idx=0, max_norm=1)

    def loss(step):
        return (table(torch.arange(9)) + 8.5 - 3 * step + 1).sum().sub(30).log()  # origin

    train(table, loss)


@case("bias came in with -inf")
def in_the_bias_of_a_target_network(model):
    target = nn.Linear(4, 3).requires_grad_(False)
    target.bias.numpy()[:] = -torch.inf
    train(model, lambda _: (model(x := torch.rand(8, 4)) - target(x)).square().mean())  # origin


@case("running statistic", "0 / 0")
def in_a_buffer_that_is_assigned(model):
    model.register_buffer("mean", torch.zeros(3))

    def loss(step):
        y = model(torch.rand(8, 4))
        model.mean.data = y.detach().sum(0) * (step != 6) / (step != 6)  # origin
        return y.sum()

    train(model, loss)


@case("0 / 0", step=2)
def in_a_list_of_returns(model):
    def loss(step):
        returns = [torch.zeros(()) / (step - 2) for _ in range(3)]  # origin
        return (model(torch.rand(8, 4)) * torch.tensor(returns)).sum()

    train(model, loss)


@case("sqrt", phase="backward")
def beside_a_harmless_nan(model):
    def loss(step):
        y = model(torch.rand(8, 4))
        empty = y[:0].mean()
        return empty + (y * 0).sqrt().sum()  # origin

    train(model, loss)


def after_the_backward(model, spoiled):
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.rand(8, 4)).sum().backward()
    spoiled(model).data.zero_().div_(0)  # origin
    optimizer.step()


def test_a_write_between_the_backward_and_the_step_is_not_put_down_to_the_optimizer():
    for spoiled in (lambda model: model.bias.grad, lambda model: model.bias):
        with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
            after_the_backward(nn.Linear(4, 3), spoiled)
        assert caught.value.origin.line == marked(after_the_backward), caught.value


@case("0 / 0")
def in_a_row_that_is_normalised_after_the_step(_):
    table = nn.Embedding(9, 4, padding_idx=0)
    optimizer = torch.optim.SGD(table.parameters())
    for _ in range(3):
        table(torch.arange(1, 9)).sum().backward()
        optimizer.step()
        table.weight.data.div_(table.weight.data.norm(dim=1, keepdim=True))  # origin
        table.weight.data.clamp_(-1, 1)


@case("sqrt", phase="backward")
def beside_a_root_without_gradients_in_a_checkpoint(model):
    def block(x):
        h = model(x)
        root = (h * 0).sqrt()  # origin
        with torch.no_grad():
            lengths = (h - h).square().sum(-1, keepdim=True).sqrt()
        return root + lengths

    x = torch.rand(8, 4, requires_grad=True)
    train(model, lambda _: checkpoint(block, x, use_reentrant=True).sum())


def scaled_steps(model, loss_at):
    optimizers = [torch.optim.SGD([p], 0.01) for p in model.parameters()]
    scaler = torch.amp.GradScaler("cpu", 2.0**24)
    for step in range(1, 7):
        model.zero_grad()
        for micro in range(2):
            with torch.autocast("cpu", torch.float16):
                y = model(torch.rand(8, 4))
            y.isinf().any()
            scaler.scale(loss_at(y.float(), (step, micro))).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()


@case("0 / 0", step=3)
def behind_an_overflow_that_a_scaler_cures(model):
    scaled_steps(model, lambda y, when: (y * (when != (3, 1)) / (when != (3, 1))).sum())  # origin


@case("sqrt", phase="backward", step=1)
def beside_an_overflow_that_a_scaler_cures(model):
    def loss(y, _):
        root = (y[0] * 0).sqrt().sum()  # origin
        return root + y.half().float().sum()

    scaled_steps(model, loss)


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / ctx.saved_tensors[0].abs()  # origin


@case("0 / 0", phase="backward", step=3)
def in_a_custom_backward(model):
    train(model, lambda step: Binarise.apply(model(torch.rand(8, 4)) * (step != 3)).sum())


in_a_custom_backward.marked_in = Binarise


@case("/ 0", phase="backward", step=2)
def in_a_hook(model):
    def loss(step):
        y = model(torch.rand(8, 4))
        y.register_hook(lambda gradient: gradient / (step - 2))  # origin
        return y.sum()

    train(model, loss)


@case("log(-")
def refused_by_categorical(model):
    def loss(step):
        logits = model((torch.rand(8, 4) + 3 - step).log())  # origin
        return torch.distributions.Categorical(logits=logits).entropy().mean()

    train(model, loss)


@case("sqrt(-")
def refused_by_binary_cross_entropy(model):
    def loss(step):
        p = model((torch.rand(8, 4) + 3 - step).sqrt()).sigmoid()  # origin
        return F.binary_cross_entropy(p, torch.ones(8, 3))

    train(model, loss)


@case("no alignment", "zero_infinity", step=3)
def an_impossible_alignment(model):
    def loss(step):
        logs = model(torch.rand(6 - step, 1, 4)).log_softmax(-1)
        return F.ctc_loss(logs, torch.tensor([[1, 2, 1, 2]]), [len(logs)], [4])  # origin

    train(model, loss, 3)


@case("sqrt(-", step=3)
def in_inference(model):
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x.sqrt())  # origin

    net = Net(model).eval()
    with torch.inference_mode():
        for step in range(1, 5):
            net(torch.rand(8, 4) + 2 - step)[:, -1].argmax()


@case("sqrt(-")
def with_a_grad_scaler(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for step in range(1, 9):
        with torch.autocast("cpu", torch.float16):
            loss = model((torch.rand(8, 4) + 6 - step).sqrt()).float().square().sum()  # origin
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@case("log(-", step=3)
def in_a_closure(model):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 5):

        def closure(step=step):
            model((torch.rand(8, 4) + 2 - step).log()).sum().backward()  # origin

        optimizer.step(closure=closure)


@case("0 / 0", step=2)
def beside_a_compiled_model(model):
    compiled = torch.compile(model, backend="aot_eager")

    def loss(step):
        y = compiled(torch.rand(8, 4)) * (step != 2)
        return (y / y.abs().sum()).sum()  # origin

    train(model, loss)


@case("x came in with NaN")
def in_the_data_of_a_compiled_model(model):
    x = torch.from_numpy(torch.full((8, 4), NAN).numpy())
    torch.compile(model, backend="aot_eager")(x).sum().backward()  # origin
    torch.optim.SGD(model.parameters()).step()


@case("log(-", step=2)
def before_a_compiled_optimizer(model):
    update = torch.compile(torch.optim.SGD(model.parameters()).step, backend="aot_eager")
    for step in range(1, 4):
        model((torch.rand(8, 4) + 1 - step).log()).square().sum().backward()  # origin
        update()


@case("log(-")
def after_a_step_that_raised(model):
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ZeroDivisionError):
        optimizer.register_step_pre_hook(lambda *_: (1 / len(calls), None)[1])
        calls = []
        optimizer.step()
    calls.append(1)

    def loss(step):
        return (model.weight * torch.tensor(2.5 - step).log()).sum()  # origin

    train(model, loss, 4, optimizer)


@case("sqrt(-", step=3)
def in_a_compiled_function_past_a_repair_and_a_break(model):
    def risky(x, shift):
        entropy = (x.round() * x.round().log()).sum()
        torch._dynamo.graph_break()
        return model((x + shift).sqrt()) * entropy.exp()  # origin

    fused = torch.compile(risky, backend="fusepass")
    train(model, lambda step: fused(torch.rand(8, 4), torch.tensor(2.0 - step)).sum())


@case("sqrt(-", step=2)
def behind_deferred_logits_and_their_repairs(_):
    model = deferred(Model())

    def loss(step):
        logits = model(batch()[0]).masked_fill(torch.arange(301) < 9, -torch.inf)
        p = logits.softmax(-1)
        entropy = -(p * p.log()).sum(-1).mean()
        assert is_deferred(logits)
        scaled = cross_entropy(model(batch()[0]), batch()[1]) * (1.5 - step)
        return entropy + scaled.sqrt()  # origin

    train(model, loss)


@case("Adam wrote", "model.weight", "eps=1e-08 is 0 in float16", phase="optimizer", step=1)
def in_the_optimizer(model):
    optimizer = torch.optim.Adam(model.half().parameters())
    model(torch.eye(4).half()[:2]).sum().backward()
    optimizer.step()  # origin


@case("running statistic", "running_var", "overflows")
def in_a_running_statistic(model):
    norm = nn.BatchNorm1d(4)

    def loss(step):
        return norm(torch.randn(8, 4) * (1e20 if step == 3 else 1)).nan_to_num().sum()  # origin

    train(model, loss)


@pytest.mark.usefixtures("graphs", "no_compiler")
@pytest.mark.parametrize("script, words, phase, step", CASES)
def test_the_line_the_cause_and_the_step(script, words, phase, step):
    model = nn.Linear(4, 3)
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        script(model)
    origin, line = caught.value.origin, marked(getattr(script, "marked_in", script))
    assert (origin.file, origin.line, origin.phase) == (__file__, line, phase), origin
    assert all(word in str(origin) for word in words), origin
    assert step in (None, origin.step), origin
    assert phase == "optimizer" or all(p.isfinite().all() for p in model.parameters())


def test_it_advises_compiling_only_if_that_cures_the_step():
    def both(p):
        return (p * p.log()).sum() + (p - 0.5).sqrt().sum()

    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        both(torch.tensor([0.0, 1.0], requires_grad=True)).backward()
    assert "repairs" not in str(caught.value)


def noisy_entropy(p):
    print(end="")
    return (p * p.log()).sum()


def test_advice_names_what_would_break_the_graph():
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        noisy_entropy(torch.zeros(2, requires_grad=True)).backward()
    assert "once `print` no longer breaks its graph, fusepass run --compile" in str(caught.value)


def test_it_warns_once_and_not_of_the_weights_that_were_then_spoiled():
    with warnings.catch_warnings(record=True) as caught, fusepass.watch("warn"):
        warnings.simplefilter("always")
        equal_rewards(nn.Linear(4, 3))
    messages = [str(w.message) for w in caught]
    assert len(messages) == 1 and f":{marked(equal_rewards)}" in messages[0], "".join(messages)


def test_a_step_that_cannot_be_replayed_says_what_is_known():
    model, x = nn.Linear(4, 3), torch.zeros(1 << 17, 4).detach().numpy()
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        given = torch.from_numpy(x)
        loss = model(given / given).sum()
        x += 1
        loss.backward()
    assert caught.value.origin.line == 0
    assert "the loss is not finite at" in str(caught.value) and "overwritten" in str(caught.value)


def test_a_replay_leaves_the_user_s_tensors_and_random_numbers_alone():
    calls = torch.zeros(())

    class Counting(Binarise):
        @staticmethod
        def forward(ctx, x):
            calls.add_(random.random())
            return Binarise.forward(ctx, x)

    def run():
        random.seed(0), calls.zero_()
        model = nn.Linear(4, 3)
        train(model, lambda step: Counting.apply(model(torch.rand(8, 4)) * (step != 3)).sum(), 3)
        return calls.item(), random.random()

    with pytest.warns(RuntimeWarning, match="0 / 0"), fusepass.watch("warn"):
        got = run()
    assert got == run()


def test_the_last_write_to_a_large_weight_is_not_said_to_be_the_cause():
    model = nn.Linear(1024, 512)
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        model.weight.data.mul_(NAN).clamp_(-1, 1)
        train(model, lambda _: model(torch.rand(1024)).square().sum())
    assert "an earlier write may have made it" in caught.value.origin.reason


def test_an_optimizer_that_tests_only_its_settings_is_stopped_in_time():
    class Checked(torch.optim.SGD):
        def __init__(self, parameters):
            assert torch.tensor(0.1).isfinite()
            super().__init__(parameters, 0.1)

    model = nn.Linear(4, 3)
    with pytest.raises(fusepass.NonFiniteError), fusepass.watch():
        train(
            model, lambda _: model(torch.rand(4) / 0).square().sum(), 1, Checked(model.parameters())
        )
    assert model.weight.isfinite().all()


def test_another_error_is_left_as_it_is():
    with pytest.raises(RuntimeError, match="must match"), fusepass.watch():
        torch.full((3,), NAN) + torch.ones(2)


def test_a_bad_mode_is_a_clear_error():
    with pytest.raises(ValueError, match="mode must be 'raise' or 'warn', got True"):
        fusepass.watch(True)


@pytest.mark.parametrize(
    "script",
    [in_the_optimizer, in_a_custom_backward, refused_by_categorical, an_impossible_alignment],
)
def test_locate_names_the_same_line(script):
    model = nn.Linear(4, 3)
    if script is in_the_optimizer:
        optimizer = torch.optim.Adam(model.half().parameters())
        origin = fusepass.locate(
            lambda: (model(torch.eye(4).half()[:2]).sum().backward(), optimizer.step())
        )()
        assert (
            origin.phase == "optimizer" and "model.weight" in origin.reason and "eps" in origin.hint
        )
    else:
        origin = fusepass.locate(script)(model)
        assert origin.line == marked(getattr(script, "marked_in", script)), origin
    assert all(p.isfinite().all() for p in model.parameters())


def test_locate_names_a_statistic_and_the_forward_line_of_an_inner_gradient():
    norm = nn.BatchNorm1d(4)
    origin = fusepass.locate(lambda x: norm(x).nan_to_num())(torch.randn(8, 4) * 1e20)
    assert "running statistic norm.running_var" in origin.reason
    origin = fusepass.locate(a_gradient_inside_the_loss)(nn.Linear(4, 3))
    assert (origin.line, origin.phase) == (marked(a_gradient_inside_the_loss), "backward")


def test_a_logarithm_that_a_rule_wrote_again_is_named_at_its_own_line():
    def loss(z, p):
        logs = p.log()
        return (z * logs).sum()

    layer = torch.nn.Linear(4, 5)
    compiled = torch.compile(loss, backend="fusepass", options={"fusepass.kernels": False})
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch():
        compiled(layer(torch.ones(2, 4)), torch.tensor([[1.0], [-1.0]])).backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    assert caught.value.origin.line == loss.__code__.co_firstlineno + 1
