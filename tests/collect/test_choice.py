"""RLlib's loop runs for whatever needs episodes, and nothing that the user has set is skipped."""

import logging

import gymnasium as gym
import numpy as np
import pytest
import tree
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_mabuffers import DQN, DQNConfig, PrioritizedEpisodeReplayBuffer, SACConfig
from rllib_mabuffers.algorithms.collect.runner import collect
from rllib_mabuffers.compat.versions import RAY

from ..algorithms.helpers import Counting, brief, trained, two_policies
from ..batches.helpers import P
from .helpers import PATHS, SMALL, figures, filled, on_path, runner_of
from .uneven import Lone

pytestmark = pytest.mark.usefixtures("ray_running")
seen = []


def small(kind=DQNConfig, env=Lone):
    seen.clear()
    return brief(kind(), env).rl_module(model_config=SMALL)


class Watches(RLlibCallback):
    def on_episode_step(self, *, episode, **_):
        seen.append(episode)


class Notes(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        seen.extend(episodes)
        return batch


class OwnRunner(SingleAgentEnvRunner):
    def sample(self, **kwargs):
        seen.extend(episodes := super().sample(**kwargs))
        return episodes


class OwnAdd(PrioritizedEpisodeReplayBuffer):
    def add(self, episodes, weight=None):
        seen.extend(episodes)
        super().add(episodes, weight)


NEEDS = {
    "the callback on_episode_step": lambda config: config.callbacks(Watches),
    "the callback on_sample_end": lambda config: config.callbacks(
        on_sample_end=lambda samples, **_: seen.extend(samples)
    ),
    "the connector Notes": lambda c: c.env_runners(module_to_env_connector=lambda *_: Notes()),
    "the runner class OwnRunner": lambda config: config.env_runners(env_runner_cls=OwnRunner),
    "the buffer's own add": lambda config: config.training(replay_buffer_config={"type": OwnAdd}),
}


def choices(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("rllib_mabuffers")]


@pytest.mark.parametrize("reason", NEEDS)
def test_what_needs_episodes_gets_them_and_the_log_says_so_once(reason, caplog):
    with trained(NEEDS[reason](small()), 2):
        assert choices(caplog) == [f"Sampling uses RLlib's slower loop, because of {reason}."]
    assert len(seen) >= 60
    assert all(isinstance(episode, SingleAgentEpisode) for episode in seen)


def test_the_collector_and_the_lean_update_are_the_default(caplog):
    caplog.set_level(logging.INFO, "rllib_mabuffers")
    config = small().callbacks(on_train_result=lambda **_: seen.append("result"))
    config.evaluation(evaluation_interval=1, evaluation_duration=3)
    with trained(config, 2) as (_, result):
        assert sorted(choices(caplog)) == [
            "Evaluation uses the collector.",
            "Learning uses the lean update.",
            "Sampling uses the collector.",
        ]
    assert result["evaluation"]["env_runners"]["num_episodes"] == 3
    assert seen == ["result"] * 2


def test_a_connector_that_is_added_later_runs():
    with trained(small()) as (algo, _):
        algo.env_runner._env_to_module.prepend(Notes())
        algo.train()
    assert len(seen) >= 30


def test_a_mapping_that_reads_the_episode_gets_a_real_one(caplog):
    def mapping(agent, episode):
        return f"p{len(episode.agent_ids) % 2}"

    config = two_policies(small(env=Counting)).multi_agent(policy_mapping_fn=mapping)
    with trained(config) as (algo, _):
        assert sorted(algo.local_replay_buffer.get_module_ids()) == ["p0", "p1"]
    assert choices(caplog) == [
        "Sampling uses RLlib's slower loop, because of what policy_mapping_fn reads."
    ]


def test_sample_gives_episodes_between_iterations_and_no_rows_are_joined_wrongly():
    config = two_policies(small(env=Counting)).evaluation(evaluation_interval=1)
    with trained(config) as (algo, _):
        for runner in (algo.env_runner, algo.eval_env_runner):
            assert [len(episode) for episode in runner.sample(num_timesteps=9)] == [7, 2]
        algo.train()
        rows = algo.local_replay_buffer.sample_batch(2000)["p0"]
    np.testing.assert_array_equal(rows["new_obs"], rows["obs"] + 1)


def test_a_subclasss_training_step_is_called_for_every_round():
    class Counted(DQN):
        def training_step(self):
            super().training_step()
            seen.append(self.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime")))

    algo = Counted(small().env_runners(rollout_fragment_length=10))
    algo.train(), algo.stop()
    assert seen == [10, 20, 30]


class Fails(Lone):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 8:
            raise OSError("the simulator has gone")
        return super().step(action)


def test_failed_envs_are_made_anew_if_the_config_says_so():
    config = small(env=Fails).env_runners(rollout_fragment_length=5, num_envs_per_env_runner=2)
    with pytest.raises((OSError, RuntimeError)):
        filled(runner_of(config), 6)
    runner = runner_of(config.fault_tolerance(restart_failed_sub_environments=True))
    buffer = filled(runner, 6)
    assert len(buffer) == figures(runner)["num_env_steps_sampled/"] >= 60
    for episode in buffer.iter_episodes():
        assert set(np.diff([info["t"] for info in episode.infos])) == {-1}


class Numbered(Lone):
    """Episode n has one step, which pays n."""

    count = 0

    def step(self, action):
        self.count += 1
        return self.observe(), float(self.count), True, False, {}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("least", [{"sample": 150}, {"train": 32 * 131}])
def test_returns_are_those_of_all_the_iterations_episodes(path, least):
    config = on_path(small(env=Numbered), path)
    config.reporting(**{f"min_{unit}_timesteps_per_iteration": n for unit, n in least.items()})
    with trained(config) as (_, result):
        found = [result["env_runners"][f"episode_return_{name}"] for name in ("min", "mean", "max")]
    assert found == pytest.approx([1, 75.5, 150] if RAY >= (2, 53) else [51, 100.5, 150])


@pytest.mark.parametrize("whole", [True, False])
def test_a_wrapper_that_is_added_later_takes_effect(whole):
    with trained(small(env=Numbered)) as (algo, _):
        outer = algo.env_runner.env
        if whole:
            outer.env = gym.wrappers.vector.TransformReward(outer.env, lambda r: r * 0 - 1)
        else:
            outer.env.envs = [gym.wrappers.TransformReward(outer.env.envs[0], lambda _: -1.0)]
        assert algo.train()["env_runners"]["episode_return_min"] == -1
        assert (algo.local_replay_buffer.sample_batch(500)[P]["rewards"] == -1).any()


@pytest.mark.parametrize("method", ["forward_exploration", "_forward_exploration"])
def test_a_method_that_is_replaced_on_the_module_is_called(method):
    with trained(small()) as (algo, _):
        real = getattr(algo.get_module(), method)
        setattr(algo.get_module(), method, lambda *a, **k: seen.append(1) or real(*a, **k))
        algo.train()
    assert len(seen) == 30


def test_an_env_that_logs_gets_the_real_logger():
    def watch(env_runner, env, **_):
        def note(reward):
            seen.append(type(env_runner.metrics))
            return reward

        env.envs[0] = gym.wrappers.TransformReward(env.envs[0], note)

    with trained(small().callbacks(on_environment_created=watch)):
        assert seen == [MetricsLogger] * 30


def test_a_seed_repeats_a_run_and_another_does_not():
    def weights(seed):
        with trained(small().debugging(seed=seed), 3) as (algo, _):
            return np.concatenate([own.ravel() for own in algo.get_module().get_state().values()])

    assert (weights(1) == weights(1)).all()
    assert (weights(1) != weights(2)).any()


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_exploration_is_uniform_over_the_allowed_actions(epsilon):
    config = small().environment(env_config={"masks": True}).training(epsilon=epsilon)
    runner = runner_of(config.env_runners(rollout_fragment_length=3000))
    chunks, greedy = collect(runner), []
    for steps in (chunk.agents[0] for chunk in chunks):
        obs, actions = steps.data["obs"], steps.data["actions"]
        assert obs["action_mask"][np.arange(steps.rows), actions].all()
        best = runner.module.forward_inference({"obs": runner._convert_to_tensor(obs)})["actions"]
        greedy += (best.numpy() == actions).tolist()
    assert np.mean(greedy) == pytest.approx(1 - epsilon / 2, abs=0.03)  # Two are allowed.


@pytest.mark.skipif(RAY < (2, 61), reason="its runners take no vector env of the user's")
def test_a_vector_env_that_resets_in_the_same_step_is_refused():
    def make(num_envs):
        return gym.vector.SyncVectorEnv([lambda: Lone({})] * num_envs, autoreset_mode="SameStep")

    gym.register("SameStep-v0", vector_entry_point=make)
    config = small(env="SameStep-v0").env_runners(gym_env_vectorize_mode="vector_entry_point")
    with pytest.raises(ValueError, match="has the autoreset mode"):
        runner_of(config)


def test_an_observation_of_another_shape_is_refused():
    class Shrinks(Lone):
        def step(self, action):
            obs, *rest = super().step(action)
            return (obs if self.left > 1 else obs[:1]), *rest

    with pytest.raises((ValueError, RuntimeError)) as error:
        filled(runner_of(small(env=Shrinks)), 50)
    assert "has the shape (1,)" in str(error.value.__cause__ or error.value)


@pytest.mark.parametrize(
    "config", [lambda: two_policies(small(env=Counting)), lambda: small(SACConfig, "Pendulum-v1")]
)
def test_results_have_the_keys_and_counts_of_rllibs_loop_and_update(config):
    def results(path):
        own = on_path(config(), path)
        if path == "rllib":
            own.training(learner_class=type("Own", (own.learner_class,), {"__module__": __name__}))
        with trained(own, 2) as (_, result):
            flat = tree.flatten_with_path({k: v for k, v in result.items() if k != "config"})
        named = {"/".join(map(str, path)): value for path, value in flat}
        return {k: v for k, v in named.items() if "connector" not in k and "env_to_module" not in k}

    ours, theirs = map(results, PATHS)
    assert ours.keys() == theirs.keys()
    words = (
        "steps_trained",
        "steps_sampled",
        "num_episodes",
        "target_update",
        "seq_no",
        "size_mean",
    )
    counts = [k for k in ours if any(w in k for w in words) and "throughput" not in k]
    counts = [k for k in counts if not k.startswith("replay_buffer")]
    assert len(counts) > 15
    assert {k: ours[k] for k in counts} == pytest.approx({k: theirs[k] for k in counts})


@pytest.mark.slow
def test_remote_runners_collect_and_evaluate():
    config = two_policies(small(env=Counting)).env_runners(num_env_runners=1)
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1, evaluation_duration=3)
    with trained(config, 2) as (algo, result):
        for group in (algo.env_runner_group, algo.eval_env_runner_group):
            state = group.foreach_env_runner(
                lambda own: (own._has_collected, own.chunk_request), local_env_runner=False
            )
            assert state == [(True, None)]
        assert len(algo.local_replay_buffer) == result["num_env_steps_sampled_lifetime"] == 60
    assert result["evaluation"]["env_runners"]["episode_len_mean"] == 7


def test_a_filter_that_writes_back_is_stored():
    config = small().env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    episode = next(filled(runner_of(config), 5, "rllib").iter_episodes())
    assert not episode.observations[0].any()  # The first is its own mean.
