"""The collector and RLlib's loop store the same rows, which are the env's, and report alike."""

import random

import numpy as np
import pytest
import tree
from gymnasium import spaces

from rllib_mabuffers import DQNConfig, QMIXConfig, SACConfig
from rllib_mabuffers.compat.versions import RAY

from .helpers import LSTM, PATHS, SMALL, agents_of, by_halves, figures, filled, runner_of
from .uneven import Lone, Row, Uneven

KINDS = {
    "dense": (DQNConfig, SMALL, {}),
    "masks": (DQNConfig, SMALL | {"fcnet_activation": "relu"}, {"masks": True}),
    "torch": (DQNConfig, SMALL | {"fcnet_activation": "elu"}, {}),
    "shifted": (DQNConfig, SMALL, {"actions": spaces.Discrete(3, start=-4)}),
    "recurrent": (DQNConfig, LSTM, {"masks": True}),
    "continuous": (SACConfig, SMALL, {"actions": spaces.Box(2, 6, (2,))}),
    "discrete SAC": (SACConfig, SMALL, {"masks": True}),
}


def drawn_sampling(rng):
    return {
        "num_envs_per_env_runner": rng.randint(1, 3),
        "rollout_fragment_length": rng.randint(1, 7),
        "batch_mode": rng.choice(["truncate_episodes"] * 3 + ["complete_episodes"]),
    }


def config_of(kind, env, seed, sampling, **env_config):
    config, model, own = KINDS[kind]
    config = config().environment(env, env_config=own | env_config, disable_env_checking=True)
    return (
        config.rl_module(model_config=model)
        .env_runners(explore=False, **sampling)
        .debugging(seed=seed)
    )


def contents(episode):
    def of(own):
        outputs = {name: list(values) for name, values in own.extra_model_outputs.items()}
        columns = list(own.observations), list(own.actions), list(own.rewards), list(own.infos)
        return *columns, outputs, own.is_terminated, own.is_truncated, own.module_id

    steps = {
        agent: str(own.data) for agent, own in getattr(episode, "env_t_to_agent_t", {}).items()
    }
    return {agent: of(own) for agent, own in agents_of(episode).items()}, steps


def assert_close(first, second):
    if isinstance(first, str | None):
        assert first == second
    else:
        np.testing.assert_allclose(np.float64(first), np.float64(second), atol=1e-5)


def compare(config):
    """Returns the runners and their buffers, by path."""
    runners = {path: runner_of(config, path) for path in PATHS}
    runners["rllib"].module.set_state(runners["collector"].module.get_state())
    buffers = {path: filled(runners[path], 20, path) for path in PATHS}
    held = ([contents(own) for own in buffers[path].iter_episodes()] for path in PATHS)
    tree.map_structure(assert_close, *held)
    ours, theirs = (figures(runners[path]) for path in PATHS)
    unlike = ("module_episode_returns",) * (RAY < (2, 53))  # There it has one agent's alone.
    ours, theirs = (
        {k: v for k, v in own.items() if not k.startswith(unlike)} for own in (ours, theirs)
    )
    assert ours == pytest.approx(theirs, nan_ok=True, abs=1e-4)
    return runners, buffers


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_several_agents(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    sampling, waits, unit = drawn_sampling(rng), seed % 2, rng.choice(["env_steps", "agent_steps"])
    seed = rng.randrange(9999)
    config = by_halves(config_of(kind, Uneven, seed, sampling, waits=waits))
    runners, buffers = compare(config.multi_agent(count_steps_by=unit))
    logs = [rows for env in runners["collector"].env.envs for rows in env.unwrapped.log]
    by_first_row = {rows[0].obs: rows for episode in logs for rows in episode.values()}
    for episode in buffers["collector"].iter_episodes():
        for own in agents_of(episode).values():
            seen = [(obs["obs"] if isinstance(obs, dict) else obs)[0] for obs in own.observations]
            actions = [np.ravel(action)[0] for action in own.actions]
            actions = [4 + 2 * action for action in actions] if kind == "continuous" else actions
            rows = [
                Row(*row, False, False) for row in zip(seen, actions, own.rewards, strict=False)
            ]
            rows[-1] = rows[-1]._replace(terminated=own.is_terminated, truncated=own.is_truncated)
            np.testing.assert_allclose(rows, by_first_row.pop(rows[0].obs), atol=1e-5)
    assert not by_first_row or sampling["batch_mode"] == "complete_episodes"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_one_agent(kind, seed):
    sampling = drawn_sampling(random.Random(f"{kind} {seed}"))
    _, buffers = compare(config_of(kind, Lone, seed, sampling))
    assert len(buffers["collector"]) >= 8


def test_one_agent_in_processes_of_its_own():
    sampling = {"num_envs_per_env_runner": 2, "gym_env_vectorize_mode": "async"}
    runners, _ = compare(config_of("dense", Lone, 0, sampling | {"rollout_fragment_length": 3}))
    for runner in runners.values():
        runner.stop()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_team_gets_the_rewards_of_its_dead(path, length):
    config = QMIXConfig().environment(
        Uneven, env_config={"late_rewards": True}, disable_env_checking=True
    )
    config.env_runners(rollout_fragment_length=length).rl_module(model_config=SMALL)
    runner = runner_of(config.debugging(seed=length), path)
    buffer = filled(runner, 100 // length, path, replay_mode="synchronized")
    returns = [episode.get_return() for episode in buffer.iter_episodes()]
    paid = runner.env.envs[0].unwrapped.paid
    assert returns == paid[: len(returns)]
    assert paid != [
        sum(r.reward for own in rows.values() for r in own)
        for rows in runner.env.envs[0].unwrapped.log
    ]
