"""A training script that knows nothing of fusepass, and goes to NaN.

python examples/train_to_nan.py
fusepass run examples/train_to_nan.py
"""

import torch


@torch.compile
def loss_of(logits, target):
    p = torch.sigmoid(logits)
    return -(target * torch.log(p) + (1 - target) * torch.log(1 - p)).mean()


torch.manual_seed(0)
x = torch.randn(256, 16) * 5
target = (x[:, :1] > 0).float()
model = torch.nn.Linear(16, 1)
optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(201):
    optimiser.zero_grad()
    loss = loss_of(model(x), target)
    loss.backward()
    optimiser.step()
    if step % 100 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")
