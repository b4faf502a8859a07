from examples import tune_from_yaml

import re
import textwrap
from pathlib import Path

import pytest

from rllib_mabuffers.compat.buffer_types import buffer_class

SAMPLE = Path(tune_from_yaml.__file__).with_name("buffer_search.yaml").read_text()
OURS = "rllib_mabuffers.MultiAgentPrioritizedReplayBuffer"
RLLIB = "ray.rllib.utils.replay_buffers"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "file").write_text(text, encoding)
        return tune_from_yaml.read(tmp_path / "file")

    return read


def changed(old, new):
    assert old in SAMPLE
    return SAMPLE.replace(old, new)


def test_the_sample(read):
    ((name, run, stop, config, samples),) = read(SAMPLE)
    assert (name, run, stop, samples) == (None, "DQN", {"training_iteration": 3}, 1)
    assert repr(config["replay_buffer_config"]["capacity"]) == "{'grid_search': [1000, 100000]}"
    assert read(SAMPLE, "utf-8-sig") == read(SAMPLE, "utf-16") == read(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("iteration: 3", "iteration: 3e0"),
        ("iteration: 3", "iteration: '3'"),
        ("run: DQN", "run: dqn"),
        ("run: DQN", "run: DQN\nenv: CartPole-v1"),
        ("batch_size: 64", "batch_size: 6.4E1"),
        ("[1e3, 1e5]", "[1_000, 1.0e+5]"),
        ("0.6]", "6e-1]"),
        ("0.6]", "0.600]"),
        ("\n", "\r\n"),
    ],
)
def test_other_spellings_mean_the_same(read, old, new):
    assert repr(read(changed(old, new))) == repr(read(SAMPLE))


def test_rllibs_own_layout(read):
    body = textwrap.indent(changed("  env: CartPole-v1\n", "") + "env: CartPole-v1\n", "  ")
    text = f"first: &first\n{body}second:\n  <<: *first\n  run: apex\n  num_samples: 2\n"
    (plain,) = read(SAMPLE)
    second = plain._replace(name="second", run="APEX", num_samples=2)
    assert read(text) == [plain._replace(name="first"), second]


def test_rllibs_other_names_for_keys_are_known(read):
    keys = "framework: torch\n  num_workers: 0\n  model: {}\n  lr: 5e-4\n  grad_clip: None\n  env:"
    (experiment,) = read(changed("env:", keys))
    assert (experiment.config["lr"], experiment.config["grad_clip"]) == (0.0005, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("run: DQN", "run: DQM", "Did you mean 'DQN'?"),
        ("run: DQN", "", "run must be"),
        ("run: DQN", "run: DQN\nenv: Acrobot-v1", "env is 'Acrobot-v1' beside run"),
        ("run: DQN", "run: DQN\nrun: SAC", "line 3: run is given twice"),
        ("stop:", "Stop:", "Did you mean 'stop'?"),
        ("  training_iteration: 3\n", "", "stop must"),
        ("training_iteration", "training_iterations", "Did you mean 'training_iteration'?"),
        ("training_iteration", "episode_reward_mean", "'env_runners/episode_return_mean'?"),
        ("iteration: 3", "iteration: three", "training_iteration must be a number"),
        ("  env: CartPole-v1\n", "", "env is missing"),
        ("replay_buffer_config", "replay_bufer_config", "Did you mean 'replay_buffer_config'?"),
        ("    min_sample_size", "  min_sample_size", "line"),
        ("Prioritized", "Prioritised", f"Did you mean '{OURS}'?"),
        (OURS, "{grid_search: [MultiAgentReplayBufer]}", "Did you mean 'MultiAgentReplayBuffer'?"),
        ("1e3", "1.000", "line 15: the number 1.000 is ambiguous"),
        ("1e3", "1,000", "line 15: the number 000 is ambiguous"),
        ("batch_size: 64", "batch_size: 1,000", "line 10: the number 1,000 is ambiguous"),
        ("batch_size: 64", "batch_size: 064", "line 10: the number 064 is ambiguous"),
        ("batch_size: 64", "batch_size: '64'", "train_batch_size is the text '64'"),
        ("learner: false", "learner: 'False'", "learner is the text 'False'"),
        ("run: DQN", "run:\xa0DQN", "no-break spaces"),
        (SAMPLE, "", "expected the keys"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(changed(old, new))


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("multiagentreplaybuffer", "MultiAgentReplayBuffer"),
        ("ReservoirBuffer", "ReservoirReplayBuffer"),
        (OURS.replace("mabuffers", "mabuffer"), OURS),
        (".." + OURS, OURS),
        (f"{RLLIB}.MultiAgentReplayBufer", f"{RLLIB}.MultiAgentReplayBuffer"),
    ],
)
def test_an_unknown_buffer_type_gets_the_nearest_spelling(typed, nearest):
    with pytest.raises(ValueError, match=f"names no class. Did you mean '{nearest}'"):
        buffer_class(typed)
    assert isinstance(buffer_class(nearest), type)
