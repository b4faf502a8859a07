"""Modules are added, frozen, unfrozen, removed and restored under real algorithms."""

import functools
import random
import shutil

import numpy as np
import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentPendulum
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME as SAMPLED

from rllib_mabuffers import ApexDQN, ApexDQNConfig, DQNConfig, SACConfig
from rllib_mabuffers.compat.learners import batch_arguments, episode_arguments, take_td_errors
from rllib_mabuffers.compat.versions import RAY

from ..helpers import assert_same
from ..saving.checkpoints import CONFIGS
from ..saving.specimens import FIXTURES
from .helpers import Counting, Turns, brief, old_stack, trained, two_policies

pytestmark = pytest.mark.usefixtures("ray_running")

SMALL = {name: [8] for name in ("fcnet_hiddens", "head_fcnet_hiddens", "fusionnet_hiddens")}


def dqn(env=Turns, **buffer):
    config = two_policies(brief(DQNConfig(), env, **{"capacity": 40} | buffer))
    config.env_runners(rollout_fragment_length=5)
    return config.rl_module(model_config=SMALL)


def sac(**buffer):
    config = two_policies(brief(SACConfig(), MultiAgentPendulum, capacity=40, **buffer))
    config.environment(env_config={"num_agents": 2}).env_runners(rollout_fragment_length=10)
    return config.rl_module(model_config=SMALL)


def apex(**buffer):
    config = two_policies(brief(ApexDQNConfig(), Turns, capacity=200, **buffer))
    config.env_runners(num_env_runners=0, rollout_fragment_length=10)
    config.training(optimizer={"num_replay_buffer_shards": 1}, training_intensity=4)
    return config.rl_module(model_config=SMALL).resources(resource_timeout_s=120)


def seated(first, second):
    return lambda agent, *_, **__: (first, second)[agent]


def add(algo, module_id, **kwargs):
    like = algo.get_module(next(iter(algo.config.policies)))
    algo.add_module(module_id, RLModuleSpec.from_module(like), **kwargs)


def online_weights(algo):
    """Without the target networks, which follow whether a module is trained or not."""
    return {
        module: np.concatenate([v.ravel() for k, v in own.items() if "target" not in k])
        for module, own in algo.learner_group.get_weights().items()
    }


def changed_by(algo, call):
    before = online_weights(algo)
    call()
    return {m for m, after in online_weights(algo).items() if (after != before[m]).any()}


def drawn(algo):
    stats = algo.local_replay_buffer.stats()
    return {k[7:]: own["sampled_count"] for k, own in stats.items() if k.startswith("policy_")}


def assert_runners_have_the_learners_weights(algo):
    state = algo.learner_group.get_state("learner/rl_module", inference_only=True)
    weights = state["learner"]["rl_module"]
    for held in algo.env_runner_group.foreach_env_runner(lambda runner: runner.module.get_state()):
        assert_same(
            {m: {name: own[name] for name in weights[m]} for m, own in held.items()}, weights
        )


class RandomLeague:
    """Makes random changes to an algorithm, and knows what they should come to."""

    def __init__(self, config, seed, directory):
        self.config, self.rng, self.directory = config, random.Random(seed), directory
        self.algo = config.build_algo()
        self.modules, self.seats, self.learning = ["p0", "p1"], ["p0", "p1"], {"p0", "p1"}
        self.names = (f"n{number}" for number in range(99))

    def go_through(self, changes):
        try:
            self.train()
            for change in changes:
                getattr(self, change)()
                self.train()
        finally:
            self.algo.stop()

    def reseated(self):
        self.seats = [self.rng.choice(self.modules[-3:]) for _ in range(2)]
        self.learning = {m for m in self.modules if self.rng.random() < 0.6} | {self.seats[0]}
        learning = frozenset(self.learning)
        trains = self.rng.choice([sorted(learning), lambda module, _batch: module in learning])
        return {
            "new_agent_to_module_mapping_fn": seated(*self.seats),
            "new_should_module_be_updated": trains,
        }

    def add(self):
        self.modules.append(next(self.names))
        add(self.algo, self.modules[-1], **self.reseated())
        assert_runners_have_the_learners_weights(self.algo)

    def remove(self):
        if len(self.modules) < 2:
            self.add()
        gone = self.modules.pop(self.rng.randrange(len(self.modules)))
        self.algo.remove_module(gone, **self.reseated())

    def freeze_or_unfreeze(self):
        self.learning ^= {self.rng.choice(self.modules)}
        state = {"learner": {"should_module_be_updated": sorted(self.learning)}}
        self.algo.learner_group.set_state(state)

    def from_checkpoint(self):
        self.restore(Algorithm.from_checkpoint)

    def restore_into_the_first_config(self):
        def restored(path):
            algo = self.config.build_algo()
            algo.restore_from_path(path)
            return algo

        self.restore(restored)

    def restore(self, how):
        path, weights = str(self.directory / next(self.names)), online_weights(self.algo)
        self.algo.save_to_path(path)
        self.algo.stop()
        self.algo = how(path)
        assert_same(online_weights(self.algo), weights)
        assert_runners_have_the_learners_weights(self.algo)

    def train(self):
        algo = self.algo
        algo.env_runner._needs_initial_reset = True  # So that the new seats are taken at once.
        before = drawn(algo)
        changed = changed_by(algo, lambda: [algo.train() for _ in range(2)])
        assert self.learning & set(self.seats) <= changed <= self.learning
        used = {module for module, count in drawn(algo).items() if count > before.get(module, 0)}
        # Ape-X draws ahead, so a batch for a module that has just been frozen may be under way.
        assert used <= self.learning or isinstance(self.config, ApexDQNConfig)


@pytest.mark.parametrize(
    ("config", "keeps_buffer", "seed"),
    [
        (dqn, False, 0),
        (functools.partial(dqn, replay_mode="synchronized"), True, 1),
        (sac, True, 2),
        pytest.param(apex, True, 3, marks=pytest.mark.slow),
    ],
    ids=["dqn", "dqn synchronized", "sac", "apex"],
)
def test_training_goes_on_after_any_series_of_changes(config, keeps_buffer, seed, tmp_path):
    changes = ["add", "add", "add", "remove", "remove", "freeze_or_unfreeze", "freeze_or_unfreeze"]
    changes += ["from_checkpoint", "restore_into_the_first_config"]
    random.Random(seed).shuffle(changes)
    config = config().training(store_buffer_in_checkpoints=keeps_buffer)
    RandomLeague(config, seed, tmp_path).go_through(changes)


@pytest.mark.parametrize("config", [dqn, sac, apex])
@pytest.mark.slow
def test_changes_with_two_learners(config, tmp_path):
    changes = ["add", "freeze_or_unfreeze", "remove"]
    changes += ["restore_into_the_first_config"] if config is dqn else []
    RandomLeague(config().learners(num_learners=2), 4, tmp_path).go_through(changes)


def test_a_module_that_was_trained_is_frozen():
    with trained(dqn(Counting)) as (algo, _):
        add(algo, "old", new_should_module_be_updated=["p0"])
        assert changed_by(algo, algo.train) == {"p0"}


def test_a_turn_based_game_trains_both_players_after_a_restore(tmp_path):
    with trained(dqn().env_runners(rollout_fragment_length=1)) as (algo, _):
        algo.save_to_path(tmp_path)
    algo = Algorithm.from_checkpoint(str(tmp_path))
    assert changed_by(algo, algo.train) == {"p0", "p1"}
    algo.stop()


class Seldom(Counting):
    """Agent 1 acts every 20th step."""

    def reset(self, **_):
        self.t = 0
        return self.observe(), {}

    def step(self, actions):
        self.t += 1
        obs = {agent: o for agent, o in self.observe().items() if not agent or self.t % 20 == 0}
        return obs, dict.fromkeys(obs, 1.0), {"__all__": self.t == 40}, {"__all__": False}, {}


@pytest.mark.parametrize("learners", [0, 2])
@pytest.mark.slow
def test_an_agent_that_seldom_acts_is_missing_from_synchronized_batches(learners):
    config = dqn(Seldom, replay_mode="synchronized", alpha=0).learners(num_learners=learners)
    with trained(config.training(train_batch_size_per_learner=16)) as (algo, _):
        assert changed_by(algo, algo.train) == {"p0", "p1"}
        if learners:  # With one row of p1's, one learner would wait for the other's gradients.
            buffer, group = algo.local_replay_buffer, algo.learner_group
            batch = buffer.sample_batch(999)
            episodes = sorted(buffer.sample(999), key=lambda episode: episode.module_id)
            uneven = MultiAgentBatch({"p0": batch["p0"][:5], "p1": batch["p1"][:1]}, 6)
            for data in (
                batch_arguments(group, uneven),
                episode_arguments(group, [*episodes[:5], episodes[-1]]),
            ):
                errors = take_td_errors(group.update(timesteps={SAMPLED: 99}, **data))
                assert {module: len(own) for module, own in errors.items()} == {"p0": 5}
            assert episode_arguments(group, [episodes[0], episodes[-1]]) == {}


@pytest.mark.parametrize(
    ("trains", "expected"),
    [
        (["p0"], {"p0"}),
        (lambda module, _batch: module == "p0", {"p0"}),
        (lambda module, batch: batch is not None and len(batch[module]) > 0, {"p0", "p1"}),
    ],
)
def test_only_rows_that_are_trained_on_are_drawn(trains, expected):
    with trained(dqn().multi_agent(policies_to_train=trains), 2) as (algo, _):
        assert {module for module, count in drawn(algo).items() if count} == expected


@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_the_old_stack_draws_only_for_the_policies_that_it_trains(mode):
    config = two_policies(brief(old_stack(DQNConfig()), Turns, replay_mode=mode))
    config.env_runners(batch_mode="complete_episodes").training(model={"fcnet_hiddens": [8]})
    with trained(config.multi_agent(policies_to_train=["p0"]), 2) as (algo, result):
        assert result["info"]["num_agent_steps_trained"] == result["info"]["num_env_steps_trained"]
        assert result["info"]["learner"]["p0"]["num_agent_steps_trained"] == 32
        assert algo.local_replay_buffer.sample(99).policy_batches.keys() == {"p0", "p1"}
        algo.env_runner.set_policy_mapping_fn(seated("p0", "p0"))
        algo.train()  # RLlib cannot remove a policy from an episode under way.
        algo.remove_policy("p1")
        assert algo.train()["replay_buffer"]["policies"].keys() <= {"p0", "__all__"}


@pytest.mark.parametrize("config", [dqn, apex])
def test_self_play_learns_from_both_sides(config):
    config = config(modules_to_store=["p0"], store_others_as="p0")
    with trained(config.multi_agent(policies_to_train=["p0"])) as (algo, _):
        add(algo, "late", new_agent_to_module_mapping_fn=seated("p0", "late"))
        assert algo.train()["replay_buffer"]["policies"].keys() == {"p0"}
        buffer = algo.local_replay_buffer
        sample = buffer.sample if isinstance(algo, ApexDQN) else buffer.sample_batch
        rows = sample(9999, beta=0)["p0"]
        assert {0, 1} == set(rows["obs"].ravel() % 2)


def test_apex_forgets_a_removed_module_and_draws_nothing_for_a_frozen_one():
    config = apex().callbacks(on_algorithm_init=lambda *, algorithm, **_: add(algorithm, "early"))
    with trained(config) as (algo, _):
        algo.remove_module("p1", new_agent_to_module_mapping_fn=seated("p0", "p0"))
        result = algo.train()
        assert result["replay_buffer"]["policies"].keys() == {"p0"}
        assert "p1" not in result["learners"]
        add(algo, "p1", new_agent_to_module_mapping_fn=seated("p0", "p1"))
        algo.train()
        assert changed_by(algo, algo.train) == {"p0", "p1"}
        add(algo, "last", new_should_module_be_updated=["p0"])
        before = drawn(algo)
        algo.train()
        assert [drawn(algo)[m] > before[m] for m in ("p0", "p1")] == [True, False]


@pytest.mark.slow
def test_an_added_module_explores_at_its_apex_runners_rate_and_outlasts_a_restart():
    def rates(runner):
        return {m: own.epsilon_schedule.get_current_value() for m, own in runner.module.items()}

    with trained(apex().env_runners(num_env_runners=1)) as (algo, _):
        add(algo, "new")
        algo.remove_module("p1", new_agent_to_module_mapping_fn=seated("p0", "new"))
        (actor,) = algo.env_runner_group._worker_manager.actors().values()
        ray.kill(actor, no_restart=False)
        while algo.train()["fault_tolerance"]["num_remote_worker_restarts"] < 1:
            pass
        assert changed_by(algo, lambda: [algo.train() for _ in range(2)]) == {"p0", "new"}
        found = algo.env_runner_group.foreach_env_runner(rates, local_env_runner=False)
        assert found == [{"p0": 0.4, "new": 0.4}]


def test_an_added_sac_module_learns_its_temperature():
    with trained(sac()) as (algo, _):
        add(algo, "new", new_agent_to_module_mapping_fn=seated("p0", "new"))
        algo.env_runner._needs_initial_reset = True
        algo.train()
        assert algo.learner_group._learner.curr_log_alpha["new"].item() != 0


def test_a_state_brings_back_the_league():
    with trained(dqn()) as (algo, _):
        add(algo, "new", new_agent_to_module_mapping_fn=seated("p0", "new"))
        algo.train()
        state, weights = algo.get_state(), online_weights(algo)
    with trained(dqn()) as (algo, _):
        algo.set_state(state)
        assert_same(online_weights(algo), weights)
        algo.env_runner._needs_initial_reset = True  # So that the new seats are taken at once.
        algo.train()
        assert algo.local_replay_buffer.get_num_timesteps("new") > 0


@pytest.mark.slow
def test_runners_take_the_weights_of_an_earlier_checkpoint(tmp_path):
    with trained(dqn().env_runners(num_env_runners=1)) as (algo, _):
        algo.save_to_path(tmp_path)
        algo.train()
        algo.restore_from_path(tmp_path)
        assert_runners_have_the_learners_weights(algo)


def test_modules_that_only_the_saved_config_has_are_named(tmp_path):
    with trained(dqn().multi_agent(policies={"p0", "p1", "b"})) as (algo, _):
        algo.save_to_path(tmp_path)
        state = algo.get_state()
    with trained(dqn()) as (algo, _):
        for restore in (lambda: algo.restore_from_path(tmp_path), lambda: algo.set_state(state)):
            with pytest.warns(UserWarning, match=r"\['b'\].*from_checkpoint"):
                restore()


def test_results_leave_out_modules_whose_rows_are_gone():
    with trained(dqn(Counting, capacity=20)) as (algo, _):
        add(algo, "new", new_agent_to_module_mapping_fn=seated("p0", "new"))
        *_, result = (algo.train()["replay_buffer"] for _ in range(2))
    assert result["policies"].keys() == result["num_module_steps_added"].keys() == {"p0", "new"}
    assert (result["fill"], result["policies"]["new"]["num_entries"]) == (1, 20)


def test_a_module_that_was_replaced_under_its_id_is_restored_as_the_replacement(tmp_path):
    with trained(dqn()) as (algo, _):
        spec = RLModuleSpec.from_module(algo.get_module("p1"))
        spec.model_config = spec.model_config | {"fcnet_hiddens": [3]}
        algo.remove_module("p1")
        algo.add_module("p1", spec, config_overrides=DQNConfig.overrides(gamma=0.5))
        algo.save_to_path(tmp_path)
        weights = online_weights(algo)
    with trained(dqn()) as (algo, _):
        algo.restore_from_path(tmp_path)
        assert_same(online_weights(algo), weights)
        assert algo.config.algorithm_config_overrides_per_module["p1"]["gamma"] == 0.5


def test_going_back_restores_removed_modules_and_names_the_newer_ones(tmp_path):
    with trained(dqn()) as (algo, _):
        algo.save_to_path(tmp_path / "first")
        add(algo, "a", new_agent_to_module_mapping_fn=seated("a", "p1"))
        algo.save_to_path(tmp_path / "second")
        weights = online_weights(algo)
        algo.remove_module("p1", new_agent_to_module_mapping_fn=seated("a", "p0"))
        algo.restore_from_path(tmp_path / "second")
        assert_same(online_weights(algo), weights)
        algo.train(), algo.train()  # Until no row of p0 is left.
        assert changed_by(algo, algo.train) == {"a", "p1"}
        with pytest.warns(UserWarning, match=r"\['a'\] stay.*mapping"):
            algo.restore_from_path(tmp_path / "first")


@pytest.mark.skipif(RAY < (2, 61), reason="older RLlib cannot read what Ray 2.61 pickled")
def test_a_checkpoint_of_format_1_names_the_modules_that_are_missing(tmp_path):
    shutil.unpack_archive(FIXTURES / "v1" / "checkpoints" / "dqn.zip", tmp_path)
    config = CONFIGS["dqn"]().multi_agent(policies={"p0"}, policy_mapping_fn=seated("p0", "p0"))
    with trained(config) as (algo, _), pytest.warns(UserWarning, match=r"\['p1'\].*from_check"):
        algo.restore_from_path(tmp_path)


def test_a_trained_module_whose_rows_are_not_stored_is_named():
    with pytest.warns(UserWarning, match=r"\['p0'\] are to be trained"):  # noqa: SIM117
        with trained(dqn(store_others_as="mian").multi_agent(policies_to_train=["p0"])):
            pass
