"""A script that compiles nothing, and goes to NaN when a batch's rewards are all equal.

fusepass run --watch examples/equal_rewards.py
"""

import torch

torch.manual_seed(0)
policy = torch.nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(1000):
    rewards = torch.randint(2, (8,)).float()
    advantages = (rewards - rewards.mean()) / rewards.std()
    loss = -(policy(torch.randn(8, 4)).log_softmax(-1)[:, 0] * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"the last loss is {loss.item():.4f}")
