"""MuZero's three functions, small enough for a CPU."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

ENV = "CartPole-v1"
ACTIONS = 2
DISCOUNT = 0.98
VALUE_SCALE = 10.0  # Values reach 1 / (1 - DISCOUNT), and the layers work best near 1.
STATE = 32

Weights = dict[str, np.ndarray]


def _layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ELU(), nn.Linear(64, outputs))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._represent = _layers(4, STATE)
        self._advance = _layers(STATE + ACTIONS, STATE + 1)
        self._predict = _layers(STATE, ACTIONS + 1)
        self._one_hot = torch.eye(ACTIONS)
        self._units = torch.tensor([1.0, 1.0, 10.0, 1.0])  # The pole's angle is small.

    def represent(self, observations: Tensor) -> Tensor:
        """The hidden states of real observations."""
        return functional.layer_norm(self._represent(observations * self._units), (STATE,))

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The next hidden states, and the rewards on the way there."""
        output = self._advance(torch.cat([states, self._one_hot[actions]], -1))
        return functional.layer_norm(states + output[..., 1:], (STATE,)), output[..., 0]

    def predict(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Policy logits and values."""
        output = self._predict(states)
        return output[..., 1:], output[..., 0] * VALUE_SCALE

    def get_weights(self) -> Weights:
        return {name: value.numpy().copy() for name, value in self.state_dict().items()}

    def set_weights(self, weights: Weights) -> None:
        self.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
