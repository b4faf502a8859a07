"""One step of training on a sampled batch."""

import numpy as np
import torch
from torch.nn import functional

from .network import VALUE_SCALE, Network


class Learner:
    def __init__(self) -> None:
        self.network = Network()
        self.steps = 0
        self._optimizer = torch.optim.AdamW(self.network.parameters(), 2e-3, fused=True)

    def train(self, sample: dict[str, np.ndarray]) -> np.ndarray:
        """Take a gradient step, and return the value error at each sampled position."""
        batch = {name: torch.tensor(values) for name, values in sample.items()}
        states, rewards = [self.network.represent(batch["observations"])], []
        for actions in batch["actions"].T:
            # Halving the gradient at each step keeps its sum over the unroll bounded.
            state, reward = self.network.advance((states[-1] + states[-1].detach()) / 2, actions)
            states.append(state)
            rewards.append(reward)
        logits, values = self.network.predict(torch.stack(states, 1))

        value_errors = values - batch["target_values"]
        reward_errors = torch.stack(rewards, 1) - batch["target_rewards"]
        policy_losses = -(batch["target_policies"] * functional.log_softmax(logits, -1)).sum(-1)
        losses = (
            ((value_errors / VALUE_SCALE) ** 2 * batch["value_mask"]).mean(1)
            + (reward_errors**2 * batch["value_mask"][:, :-1]).mean(1)
            + (policy_losses * batch["policy_mask"]).mean(1)
        )
        self._optimizer.zero_grad()
        ((losses * batch["weights"]).sum() / batch["weights"].sum()).backward()
        self._optimizer.step()
        self.steps += 1
        return value_errors[:, 0].detach().numpy()
