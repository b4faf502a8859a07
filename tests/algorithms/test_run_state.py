"""A run resumes as it stopped, through every way of restoring."""

import contextlib
import copy
import dataclasses
import functools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import tree
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.tune.schedulers import PopulationBasedTraining

from rllib_mabuffers import ApexDQNConfig, DQNConfig, EpisodeReplayBuffer, R2D2Config, SACConfig
from rllib_mabuffers.compat.versions import RAY
from rllib_mabuffers.core import Buffer

from ..batches.helpers import P
from ..data.helpers import flat
from ..saving.checkpoints import CONFIGS
from ..saving.specimens import FIXTURES
from .helpers import EchoLearner, brief, trained, two_policies
from .teams import in_episodes, squad

pytestmark = pytest.mark.usefixtures("ray_running")
needs_new_ray = pytest.mark.skipif(RAY < (2, 61), reason="it cannot read what Ray 2.61 pickled")

SMALL = {name: [8] for name in ("fcnet_hiddens", "head_fcnet_hiddens", "fusionnet_hiddens")}
LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
FALLING = [[0, 1e-2], [200, 1e-3]]


def whole(config, env=None):
    """Iterations of 30 steps and a few updates, with target updates out of step with them."""
    config = brief(config, env).rl_module(model_config=SMALL) if env else config
    config.env_runners(num_env_runners=0, rollout_fragment_length=5)
    return config.training(store_buffer_in_checkpoints=True, target_network_update_freq=20)


def dqn():
    return whole(DQNConfig(), "CartPole-v1").training(lr=FALLING)


def recurrent_dqn():
    config = dqn().rl_module(model_config=LSTM).training(burn_in_len=1, n_step=(1, 2), lr=0.01)
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    step_lr = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=4)
    return config.experimental(_torch_lr_scheduler_classes=[step_lr])


def sac():
    config = whole(SACConfig(), "Pendulum-v1")
    return config.training(actor_lr=FALLING, alpha_lr=0.1, training_intensity=5, tau=0.5)


def qmix():
    return whole(squad(lr=FALLING))


def qmix_on_episodes():
    settings = {"train_batch_episodes": 3, "agent_ids": True, "last_actions": True}
    return in_episodes(whole(squad(tau=0.1, **settings)))


def apex(kind=ApexDQNConfig):
    config = whole(kind(), "CartPole-v1").resources(resource_timeout_s=120)
    config.training(optimizer={"num_replay_buffer_shards": 1}, training_intensity=6, lr=FALLING)
    return config.training(target_network_update_freq=100, replay_buffer_config={"capacity": 999})


def r2d2():
    return apex(R2D2Config).rl_module(model_config=LSTM).training(burn_in_len=1)


SHARDED = [pytest.param(config, marks=pytest.mark.slow) for config in (apex, r2d2)]


@contextlib.contextmanager
def recorded_updates(algo):
    """The arguments with which the learner group's `update` would make each update in the block."""
    update, calls = algo._update_learners, []

    def record(data, timesteps):
        calls.append(copy.deepcopy(data | {"timesteps": timesteps}))
        return update(data, timesteps)

    algo._update_learners = record
    yield calls
    del algo._update_learners


def learners(algo):
    """Each learner's weights, targets, optimizers, temperature and clocks."""
    answers = algo.learner_group.foreach_learner(lambda learner: learner.get_state())
    return [{k: v for k, v in own.get().items() if k != "metrics_logger"} for own in answers]


def assert_equal(first, second):
    tree.map_structure(np.testing.assert_array_equal, first, second)


def check_resumes(config, path, ways):
    with trained(config) as (algo, _):
        algo.save_to_path(path)
        state, saved = algo.get_state(), learners(algo)
        with recorded_updates(algo) as updates:
            algo.train()
        later = learners(algo)
        assert later[0]["run"]["target_updates"] != saved[0]["run"]["target_updates"]
        for name in ("rl_module", "optimizer", "run"):
            assert_equal(later[0][name], later[-1][name])

        def check(restored):
            assert_equal(learners(restored), saved)
            for arguments in copy.deepcopy(updates):
                restored.learner_group.update(**arguments)
            assert_equal(learners(restored), later)

        for way in ways:
            algo.set_state(state) if way == "set_state" else algo.restore_from_path(path)
            check(algo)
        algo.set_state(state)
        assert algo.train()["training_iteration"] == 2
    with contextlib.ExitStack() as stack:
        stack.callback((new := Algorithm.from_checkpoint(str(path))).stop)
        check(new)


@pytest.mark.parametrize("config", [dqn, recurrent_dqn, sac, qmix, qmix_on_episodes, *SHARDED])
def test_the_same_batches_give_the_same_learner_after_a_restore(config, tmp_path):
    check_resumes(config(), tmp_path, ["set_state", "restore_from_path", "set_state"])


@pytest.mark.slow
@pytest.mark.parametrize("config", [recurrent_dqn, sac, qmix, qmix_on_episodes, apex, r2d2])
def test_two_learners_resume_and_stay_alike(config, tmp_path):
    config = config().learners(num_learners=2).debugging(seed=None)
    check_resumes(config, tmp_path, ["set_state", "restore_from_path"])


# What training changes and a restore does not bring back, by patterns of attribute paths.
NOT_RESTORED = {
    r"\.metrics\.|\._timers|_time(_|$)|_since_restore|_last_result|_monitor": "figures, not state",
    r"\._metrics_": "Prometheus' counters",
    r"\.grad$|\.training$": "each update sets them before it reads them",
    r"env_runner\.(env|_cached_to_module|_shared_data|_\w*episodes\w*|_seed|_needs_initial_reset)"
    r"\b": "envs start afresh, on new seeds",
    r"\.epsilon_schedule\._curr_value": "each action sets it from the runner's clock",
    r"MeanStdFilter\._filters\.None\.buffer": "RLlib never reads it on the default stack",
    r"\._(draws|takes_columns|stacked_frames|changes|modules_to_train)\b": "caches of the config",
    r"algo\._followers\b": "references to the learner's weights",
    r"algo\._(obstacle_to_lean_update|logged_choice)$": "which update runs",
    r"env_runner\.(_collector|_has_collected|rosters)\b": "the episodes under way",
    r"env_runner\.(_logged_choice|_clock|chunk_request)$|\._quota$": "set within an iteration",
    r"_learner\._errors\b": "what the last update returned",
    r"\.(target_entropy|_module_optimizers)\b": "filled on first use, from the config",
    r"\._writing_\w+$|\._opt_called$": "flags within a save or an update",
    r"\._is_stateful$|\._flat_weight|\.accessed_keys": "RLlib's and torch's caches",
    r"\._(feeders|prefetcher|fed_at|probed_at|replay|transitions)\b": "Ape-X's work in flight",
    r"env_runner\._priorities\b": "the recurrent states of the episodes under way",
    r"\._horizons\b": "a cache of the config, which comes to runners with the next weights",
}
WALKED = ("rllib_mabuffers", "ray.rllib", "torch")


def attributes(value, path="algo", seen=None):
    """The plain values that can be reached from `value`, by their paths."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield path, value.detach().numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield path, value.tolist()
    elif isinstance(value, int | float | str | bytes | np.generic | None):
        yield path, repr(float(value) if isinstance(value, int | float) else value)
    elif isinstance(value, np.random.Generator):
        yield path, repr(copy.deepcopy(value).bit_generator.state)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Buffer):
            members = {"state": repr(value.get_state())}
        elif isinstance(value, dict):
            plain = str | int | None
            members = {
                k if isinstance(k, plain) else n: v for n, (k, v) in enumerate(value.items())
            }
        elif isinstance(value, list | tuple | set | frozenset):
            members = {f"{n}{type(v).__name__}": v for n, v in enumerate(value)}
        elif any(kind.__module__.startswith(WALKED) for kind in type(value).__mro__):
            members = getattr(value, "__dict__", {})
        else:
            members = {}
        for name, own in list(members.items()):
            yield from attributes(own, f"{path}.{name}", seen)


def forgotten(config, path):
    """The attributes that training changes, and that a new algorithm lacks after a restore."""
    algo, new = config.build_algo(), config.build_algo()
    try:
        before = dict(attributes(algo))
        algo.train(), algo.train()
        algo.save_to_path(path)
        new.restore_from_path(path)
        after, restored = dict(attributes(algo)), dict(attributes(new))
    finally:
        algo.stop(), new.stop()
    changed = {name for name in after if after[name] != before.get(name)}
    assert any("exp_avg" in name for name in changed)
    lost = {name for name in changed if after[name] != restored.get(name)}
    return sorted(name for name in lost if not re.search("|".join(NOT_RESTORED), name))


@pytest.mark.parametrize("config", [dqn, recurrent_dqn, sac, qmix, qmix_on_episodes, *SHARDED])
def test_no_attribute_that_training_changes_is_forgotten(config, tmp_path):
    assert forgotten(config(), tmp_path) == []


def test_a_forgotten_attribute_would_be_found(tmp_path):
    class Counts(EchoLearner):
        def before_gradient_based_update(self, **_):
            self.count = getattr(self, "count", 0) + 1

    (name,) = forgotten(dqn().training(learner_class=Counts), tmp_path)
    assert name.endswith("_learner.count")


@pytest.mark.parametrize("config", [recurrent_dqn, sac, qmix, qmix_on_episodes])
def test_a_rollback_goes_on_as_a_new_algorithm_does(config, tmp_path):
    def goes_on(algo, from_state):
        algo.set_state(state) if from_state else algo.restore_from_path(tmp_path)
        result = algo.train()
        assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (2, 60)
        return learners(algo), algo.local_replay_buffer.priorities()

    with trained(config()) as (algo, _):
        algo.save_to_path(tmp_path)
        state = algo.get_state()
        algo.train()
        rolled_back = goes_on(algo, True)
        assert_equal(goes_on(algo, False), rolled_back)
    with contextlib.ExitStack() as stack:
        stack.callback((new := config().build_algo()).stop)
        assert_equal(goes_on(new, True), rolled_back)


def test_targets_move_on_schedule_after_a_rollback_and_in_a_new_algorithm(tmp_path):
    def next_update(algo):
        algo.train()
        return learners(algo)[0]["run"]["target_updates"][P]

    with trained(dqn().training(target_network_update_freq=40), 2) as (algo, _):
        algo.save_to_path(tmp_path)  # At step 60.
        algo.train(), algo.train()
        algo.restore_from_path(tmp_path)
        assert next_update(algo) == 80
    algo = Algorithm.from_checkpoint(str(tmp_path))
    assert next_update(algo) == 80
    algo.stop()


@pytest.mark.parametrize("config", [dqn, pytest.param(apex, marks=pytest.mark.slow)])
def test_without_the_buffer_the_warm_up_is_repeated_and_beta_goes_on(config, tmp_path):
    config = config().training(
        replay_buffer_config={"alpha": 1, "beta": [[0, 0], [60, 0], [61, 1]]}
    )
    config.training(store_buffer_in_checkpoints=False, num_steps_sampled_before_learning_starts=40)
    with trained(config, 2) as (algo, _):
        algo.save_to_path(tmp_path)
    algo = Algorithm.from_checkpoint(str(tmp_path))
    with recorded_updates(algo) as updates:
        algo.train()
        assert not updates
        algo.train()
    algo.stop()
    assert updates[0]["timesteps"]["num_env_steps_sampled_lifetime"] == 60 + 40
    assert updates[-1]["batch"][P]["weights"].min() < 1


def test_a_buffer_in_a_checkpoint_is_restored_and_kept_whatever_the_setting(tmp_path):
    with trained(dqn()) as (algo, _):
        algo.save_to_path(tmp_path / "old")
        state = algo.get_state()
    with trained(dqn().training(store_buffer_in_checkpoints=False), 2) as (algo, _):
        for restore in (lambda: algo.set_state(state), lambda: algo.restore(str(tmp_path / "old"))):
            restore()
            assert algo.local_replay_buffer.get_state() == state["replay_buffer"]
            algo.train()
        algo.save_to_path(tmp_path / "old"), algo.save_to_path(tmp_path / "new")
        assert not (tmp_path / "new" / "replay_buffer.zip").exists()
        algo.train()
        algo.restore_from_path(tmp_path / "old")
        assert len(algo.local_replay_buffer) == 60


def first_observations(algo):
    return [tuple(own.get_observations(0)) for own in algo.local_replay_buffer.iter_episodes()]


@pytest.mark.parametrize("runners", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_seeded_run_has_new_episodes_after_a_restore(runners, tmp_path):
    with trained(dqn().env_runners(num_env_runners=runners)) as (algo, _):
        algo.save_to_path(tmp_path)
        before = len(first_observations(algo))
    algo = Algorithm.from_checkpoint(str(tmp_path))
    assert algo.train()["num_env_steps_sampled_lifetime"] == 60
    starts = first_observations(algo)
    algo.stop()
    assert len(set(starts)) == len(starts) > before


def test_a_seeded_run_of_complete_episodes_does_not_repeat_one():
    with trained(dqn().env_runners(batch_mode="complete_episodes"), 3) as (algo, _):
        starts = first_observations(algo)
    assert len(set(starts)) == len(starts) > 2


@pytest.mark.slow
@pytest.mark.parametrize("local", [True, False])
def test_remote_runners_go_back_to_the_saved_filter(local):
    def filters(runner):
        return runner.get_state("env_to_module_connector")["env_to_module_connector"]

    config = recurrent_dqn().env_runners(num_env_runners=1, create_local_env_runner=local)
    with trained(config) as (algo, _):
        state = algo.get_state()
        algo.train()
        algo.set_state(state)
        for own in algo.env_runner_group.foreach_env_runner(filters):
            assert_equal(own, state["run"]["connectors"]["env_to_module_connector"])


def test_demonstrations_are_the_configs_or_else_the_checkpoints(tmp_path):
    def with_rewards(reward):
        table = flat([4])
        table |= {name: np.tile(table[name], 2) for name in table if "observations" in name}
        recorded = EpisodeReplayBuffer()
        recorded.add_dataset(table | {"rewards": [reward] * 4})
        recorded.export(tmp_path / str(reward))
        return dqn().training(replay_buffer_config={"demonstrations": tmp_path / str(reward)})

    def shown(config):
        algo = config.build_algo()
        algo.restore_from_path(tmp_path / "checkpoint")
        rows = algo.local_replay_buffer.sample_batch(99)[P]
        figures = algo.local_replay_buffer.stats(debug=True)["demonstrations"][f"policy_{P}"]
        algo.train(), algo.stop()
        return set(rows["rewards"][rows["is_demonstration"]]), figures["priority_max"]

    first, second = with_rewards(50), with_rewards(70)
    with trained(first) as (algo, _):
        algo.save_to_path(tmp_path / "checkpoint")
    assert shown(first) == ({50}, pytest.approx(50, abs=3))
    assert shown(second) == ({70}, 1)
    (tmp_path / "50").unlink()
    assert shown(first) == ({50}, pytest.approx(50, abs=3))
    with pytest.raises(FileNotFoundError, match="50"), trained(first):
        pass


def test_a_restore_takes_the_configs_learning_rate_at_once():
    with trained(sac()) as (algo, _):
        state = algo.get_state()
    with trained(sac().training(critic_lr=0.125)) as (algo, _):
        algo.set_state(state)
        optimizers = learners(algo)[0]["optimizer"]
    rates = {name: own["state"]["param_groups"][0]["lr"] for name, own in optimizers.items()}
    assert rates[f"{P}_qf"] == 0.125
    assert rates[f"{P}_policy"] == pytest.approx(1e-2 - 9e-3 * 30 / 200, rel=0.05)


def test_a_callback_may_restore_as_the_algorithm_is_built(tmp_path):
    with trained(qmix()) as (algo, _):
        algo.save_to_path(tmp_path)
    config = qmix().callbacks(
        on_algorithm_init=lambda *, algorithm, **_: algorithm.restore_from_path(tmp_path)
    )
    with trained(config) as (algo, _):
        assert len(algo.local_replay_buffer) == 60


@pytest.mark.parametrize("config", [sac, pytest.param(apex, marks=pytest.mark.slow)])
def test_a_reset_algorithm_is_as_a_new_one(config):
    other = config().training(gamma=0.5).debugging(seed=1)
    with trained(config()) as (algo, _):
        assert algo.reset_config(other.to_dict())
        assert (algo.config.gamma, len(algo.local_replay_buffer)) == (0.5, 0)
        reset = learners(algo)
        assert algo.train()["num_env_steps_sampled_lifetime"] == 30
    with contextlib.ExitStack() as stack:
        stack.callback((new := other.build_algo()).stop)
        assert_equal(reset, learners(new))


@pytest.mark.slow
@pytest.mark.parametrize("reuse_actors", [True, False])
def test_pbt_gives_the_whole_run_to_the_exploiting_trial(reuse_actors, tmp_path):
    def note(*, algorithm, result, **_):
        result["score"] = algorithm.config.gamma
        result["held"] = len(algorithm.local_replay_buffer)
        result["log_alpha"] = algorithm.learner_group._learner.curr_log_alpha[P].item()

    config = sac().training(gamma=tune.grid_search([0.5, 0.9])).callbacks(on_train_result=note)
    scheduler = PopulationBasedTraining(
        "training_iteration", "score", "max", 2, hyperparam_mutations={"critic_lr": [1e-3, 1e-4]},
        quantile_fraction=0.5, synch=True,
    )  # fmt: skip
    results = tune.Tuner(
        config.algo_class,
        param_space=config,
        tune_config=tune.TuneConfig(
            scheduler=scheduler, reuse_actors=reuse_actors, max_concurrent_trials=2
        ),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), stop={"training_iteration": 3}, verbose=0
        ),
    ).fit()
    assert not results.errors
    for result in results:
        assert (result.metrics["score"], result.metrics["held"]) == (0.9, 90)
        assert result.metrics["log_alpha"] < -0.9  # One iteration lowers it by about 0.5.


@pytest.mark.slow
def test_tune_reuses_an_actor_for_the_next_trial(tmp_path):
    config = dqn().training(gamma=tune.grid_search([0.5, 0.9]))
    results = tune.Tuner(
        config.algo_class,
        param_space=config,
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0
        ),
    ).fit()
    first, second = (result.metrics for result in results)
    assert first["pid"] == second["pid"]
    assert first["num_env_steps_sampled_lifetime"] == second["num_env_steps_sampled_lifetime"] == 60
    assert (first["config"]["gamma"], second["config"]["gamma"]) == (0.5, 0.9)


def released(name, directory):
    shutil.unpack_archive(FIXTURES / f"{name.replace('/', '/checkpoints/')}.zip", directory)
    return str(directory)


@needs_new_ray
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_checkpoint_gets_its_temperature_and_clocks_back(version, tmp_path):
    with trained(CONFIGS["sac"]().training(target_network_update_freq=25), 3) as (algo, _):
        algo.restore_from_path(released(f"{version}/sac", tmp_path))
        run = learners(algo)[0]["run"]
        assert run["log_alphas"][P] == pytest.approx(-0.012, abs=1e-3)
        assert (run["steps_sampled"], run["target_updates"]) == (60, {P: 50})
        with recorded_updates(algo) as updates:
            algo.train()
        assert len(updates) == 30


@needs_new_ray
@pytest.mark.parametrize("name", ["dqn_masks", "dqn_c51", "sac_bounds"])
def test_a_released_checkpoint_keeps_its_model(name, tmp_path):
    path = released(f"v2/{name}", tmp_path / "old")
    module = RLModule.from_checkpoint(Path(path, "learner_group/learner/rl_module", P))
    weights = module.get_state()
    with trained(CONFIGS[name]()) as (algo, _):
        assert algo.get_module().model_config["model_version"] == 2
        algo.restore_from_path(path)
        restored = algo.learner_group.get_weights()[P]
        assert_equal({name: restored[name] for name in weights}, dict(weights))
        assert algo.get_module().model_config["model_version"] == 1
        assert algo.train()["num_env_steps_sampled_lifetime"] == 90
        state = algo.get_state()
    with trained(CONFIGS[name]()) as (algo, _):
        algo.set_state(state)
        assert_equal(
            algo.learner_group.get_weights(), state["learner_group"]["learner"]["rl_module"]
        )


def test_a_missing_checkpoint_is_named():
    with trained(dqn()) as (algo, _), pytest.raises(FileNotFoundError, match="nowhere"):
        algo.restore_from_path("/nowhere")


@needs_new_ray
def test_a_released_module_joins_a_new_league_as_it_was(tmp_path):
    path = Path(released("v2/dqn_c51", tmp_path / "old"), "learner_group/learner/rl_module", P)
    config = two_policies(whole(DQNConfig(), MultiAgentCartPole)).training(num_atoms=5)
    with trained(config.environment(env_config={"num_agents": 2})) as (algo, _):
        old = RLModuleSpec.from_module(RLModule.from_checkpoint(path))
        algo.add_module("old", old)
        algo.add_module("new", dataclasses.replace(old, model_config=SMALL))
        algo.save_to_path(tmp_path / "new")
    algo = Algorithm.from_checkpoint(str(tmp_path / "new"))
    outputs = {m: len(list(algo.get_module(m).vf.parameters())[-1]) for m in ("p0", "old", "new")}
    algo.stop()
    assert outputs == {"p0": 5, "old": 1, "new": 5}
