"""The learner's loss equals one worked out from the episodes, step by step."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_mabuffers import EpisodeReplayBuffer
from rllib_mabuffers.algorithms.qmix_learner import QMIXLearner
from rllib_mabuffers.algorithms.team_batches import TeamBatches
from rllib_mabuffers.algorithms.team_spaces import TeamSpaces
from rllib_mabuffers.compat.learners import initial_states, take_td_errors
from rllib_mabuffers.core import Query, backend_of

from .teams import LSTM, SMALL, squad

GAMMA = 0.5
SPACE = spaces.Dict(
    action_mask=spaces.MultiBinary(2), obs=spaces.Box(-9, 9, (1,)), state=spaces.Box(-9, 9, (1,))
)
SPACES = {"__env_single__": (None, dict.fromkeys([0, 1]))}
TEAM = TeamSpaces(SPACES, {"all": (SPACE, spaces.Discrete(2))})

# Each episode's first (state, {agent: (obs, mask)}), and then its steps as
# ({agent: (action, reward)}, state, {agent: (obs, mask)}, the agents that die, time limit).
DEATH_THEN_TIME_LIMIT = (
    (1, {0: (1, [1, 1]), 1: (2, [1, 1])}),
    ({0: (1, 1), 1: (0, 2)}, 2, {0: (3, [1, 0]), 1: (4, [1, 1])}, {1}, False),
    ({0: (0, 4)}, 1, {0: (2, [1, 1])}, set(), True),
)
TERMINATION = (
    (2, {0: (1, [1, 1]), 1: (1, [0, 1])}),
    ({0: (0, 0), 1: (1, 5)}, 3, {0: (5, [1, 1]), 1: (5, [0, 0])}, {0, 1}, False),
)
LATE_JOINER = (
    (1, {0: (-1, [1, 1])}),
    ({0: (1, 1)}, 2, {0: (2, [1, 1])}, set(), False),
    ({0: (0, 2)}, 3, {0: (1, [0, 1]), 1: (-2, [1, 1])}, set(), False),
    ({0: (1, 1), 1: (1, 3)}, -1, {0: (3, [1, 1]), 1: (1, [1, 0])}, {0}, False),
    ({1: (0, 1)}, 2, {1: (2, [1, 1])}, set(), True),
)


def observed(state, seen):
    return {
        agent: {"obs": np.float32([x]), "action_mask": np.int8(mask), "state": np.float32([state])}
        for agent, (x, mask) in seen.items()
    }


def episode_of(script):
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "all")
    episode.add_env_reset(observations=observed(*script[0]))
    for moves, state, seen, dying, limit in script[1:]:
        actions, rewards = ({agent: move[n] for agent, move in moves.items()} for n in (0, 1))
        ends = {"terminateds": dict.fromkeys(dying, True), "truncateds": {"__all__": limit}}
        episode.add_env_step(observed(state, seen), actions, rewards, **ends)
    return episode


def learner_of(config):
    learner = QMIXLearner(
        config=config,
        module_spec=config.get_multi_rl_module_spec(
            spaces=SPACES, policy_dict={"all": RLModuleSpec(None, SPACE, spaces.Discrete(2))}
        ),
    )
    learner.build()
    return learner


def loss_and_errors(learner, scripts, window):
    """Also returns the sample, which has the weights 1, 1/2, 1/3 and so on."""
    buffer = EpisodeReplayBuffer(99, replay_mode="synchronized", state_key="state", seed=0)
    buffer.add(list(map(episode_of, scripts)))
    placement, *shape = window
    with backend_of(buffer).for_learner(Query(placement=placement)):
        sample = buffer.sample_sequences(24, *shape, agents={"all": [0, 1]})
    sample["weights"] = 1 / np.arange(1, 25)
    batches = TeamBatches(TEAM, initial_states(learner), "mixer" in learner.module)
    result = learner.update(batch=batches.make(sample, GAMMA, slice(None)))
    errors = take_td_errors([result])[ALL_MODULES]
    return float(result[ALL_MODULES]["qf_loss"].peek()), errors, sample


def set_linear(layer, weights, biases):
    layer.weight.data = torch.tensor(weights, dtype=torch.float32).reshape(layer.weight.shape)
    layer.bias.data = torch.tensor(biases, dtype=torch.float32)


def linear_layers(*networks):
    return [m for own in networks for m in own.modules() if isinstance(m, torch.nn.Linear)]


@pytest.mark.parametrize(
    ("mixer", "double_q", "expected"),
    [
        # The online values are Q(x) = (x, 2x), and the target's (3x, -x). The three steps are:
        # 0: q = (2, 2), r = 3. Agent 1 dies, and agent 0's mask forces action 0, worth 9.
        # 1: q = (3, dead), r = 4. At the time limit the online network picks -2, the target 6.
        # 2: q = (1, 2), r = 5. The team terminates.
        ("vdn", True, [4 - (3 + 4.5), 3 - (4 - 1), 3 - 5]),
        ("vdn", False, [4 - (3 + 4.5), 3 - (4 + 3), 3 - 5]),
        # The mixer is 2 elu(s q0 + 3 q1 - 1) + s, and its target 2 elu(s q0 + 3 q1 - 1) + 2 s.
        ("qmix", True, [15 - (3 + 38 / 2), 12 - (4 + (2 * math.expm1(-3) + 2) / 2), 16 - 5]),
    ],
)
def test_a_death_a_mask_and_a_time_limit_by_hand(mixer, double_q, expected):
    model = {"fcnet_hiddens": [1], "fcnet_activation": "linear", "head_fcnet_hiddens": []}
    config = squad(model=model, mixer=mixer, double_q=double_q, gamma=GAMMA)
    learner = learner_of(config.training(mixing_embed_dim=1))
    pairs = learner.module["all"].get_target_network_pairs()
    for networks, slopes in zip(zip(*pairs, strict=True), ([1, 2], [3, -1]), strict=True):
        encoder, head = linear_layers(*networks)
        set_linear(encoder, [1], [0]), set_linear(head, slopes, [0, 0])
    if mixer == "qmix":
        for slope, own in enumerate(learner.module["mixer"].get_target_network_pairs()[0], 1):
            w1, b1, w2, hidden, b2 = linear_layers(own)
            set_linear(w1, [-1, 0], [0, 3]), set_linear(b1, [0], [-1]), set_linear(w2, [0], [-2])
            set_linear(hidden, [1], [0]), set_linear(b2, [slope], [0])
    window = "start", 1
    loss, errors, sample = loss_and_errors(learner, [DEATH_THEN_TIME_LIMIT, TERMINATION], window)
    assert set(sample["batch_indexes"]) == {0, 1, 2}
    expected = np.take(expected, sample["batch_indexes"])
    assert errors[:, 0] == pytest.approx(abs(expected), abs=1e-5)
    assert loss == pytest.approx((sample["weights"] * expected**2).mean())


class Reference:
    """Runs the networks on one observation at a time, as the agents do when they act."""

    def __init__(self, learner, script, start):
        self.module, self.steps = learner.module, script[1:]
        self.seen = [script[0], *(step[1:3] for step in self.steps)]
        agent = self.module["all"]
        self.online, self.target = (
            self.values(forward, start)
            for forward in (agent.compute_q_values, agent.forward_target)
        )

    def values(self, forward, start):
        initial, states, values = self.module["all"].get_initial_state(), {}, {}
        for t in range(start, len(self.seen)):
            for agent, obs in observed(*self.seen[t]).items():
                index = (None, None) if initial else (None,)
                batch = {"obs": {name: torch.tensor(own)[index] for name, own in obs.items()}}
                first = {name: own[None] for name, own in initial.items()}
                out = forward(batch | {"state_in": states.get(agent, first)} if initial else batch)
                states[agent], values[t, agent] = out.get("state_out"), out["qf_preds"].flatten()
        return values

    def mixed(self, network, t, by_agent):
        state = torch.tensor([float(self.seen[t][0])])
        return network(state)(torch.tensor([by_agent.get(agent, 0.0) for agent in (0, 1)])).item()

    def error(self, t, n_step):
        steps, mixer = self.steps[t : t + n_step], self.module["mixer"]
        end = t + len(steps)
        taken = {a: self.online[t, a][action] for a, (action, _) in steps[0][0].items()}
        living = self.seen[end][1].keys() - steps[-1][3]
        best = {a: self.target[end, a][self.online[end, a].argmax()] for a in living}
        goal = sum(GAMMA**k * r for k, step in enumerate(steps) for _, r in step[0].values())
        goal += GAMMA ** len(steps) * self.mixed(mixer.target, end, best) if living else 0
        return self.mixed(mixer.online, t, taken) - goal


@pytest.mark.parametrize(
    ("model", "window"),
    [
        (LSTM, ("even", None)),
        (LSTM, ("even", 2, 1)),
        (SMALL, ("start", 3)),
    ],
    ids=["whole episodes", "burn-in", "n-step"],
)
def test_padded_sequences_with_deaths_and_a_joiner(model, window):
    torch.manual_seed(0)
    learner = learner_of(squad(model=model, gamma=GAMMA, lr=1e-30, target_network_update_freq=999))
    for module in learner.module.values():
        for _, target in module.get_target_network_pairs():
            for weights in target.parameters():
                weights.data += 0.3 * torch.randn_like(weights)
    scripts = [DEATH_THEN_TIME_LIMIT, TERMINATION, LATE_JOINER]
    steps = [(script, t) for script in scripts for t in range(len(script) - 1)]
    loss, errors, sample = loss_and_errors(learner, scripts, window)
    assert not sample["loss_mask"].all()
    terms, recurrent = [], model is LSTM
    for entry, (script, drawn) in enumerate(steps[i] for i in sample["batch_indexes"]):
        states = [script[0][0], *(step[1] for step in script[1:])]
        first_two = sample["state"][entry, :2, 0].tolist()
        (start,) = (t for t in range(drawn + 1) if states[t : t + 2] == first_two)
        with torch.no_grad():
            reference = Reference(learner, script, start)
            for column in np.flatnonzero(sample["loss_mask"][entry]) if recurrent else [0]:
                error = reference.error(start + column, 1 if recurrent else 3)
                assert errors[entry, column] == pytest.approx(abs(error), abs=1e-4)
                terms.append(sample["weights"][entry] * error**2)
    assert loss == pytest.approx(np.mean(terms), rel=1e-4)
