import copy

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from ..helpers import assert_same
from .helpers import CLASSES, chunk, prioritized, table, team

each_class = pytest.mark.parametrize("kind", CLASSES)
COLUMNS = ("obs", "new_obs", "rewards", "n_step", "terminateds")
FIVE_STEPS = [
    (0, 3, 1.75, 3, False),
    (1, 4, 1.75, 3, False),
    (2, 5, 1.75, 3, True),
    (3, 5, 1.5, 2, True),
    (4, 5, 1, 1, True),
]


@each_class
def test_each_extends_rllibs_class_and_has_a_single_agent_alias(kind):
    alias = kind.__name__.removeprefix("MultiAgent")
    assert getattr(rllib_mabuffers, alias) is kind
    assert issubclass(kind, getattr(rllib, kind.__name__))
    assert issubclass(kind, getattr(rllib, alias))


@each_class
@pytest.mark.parametrize("numpy", [False, True])
def test_every_step_is_drawn_with_its_n_step_return(kind, numpy):
    buffer, episode = kind(), chunk(0, 5, end="terminated")
    buffer.add(episode.to_numpy() if numpy else episode)
    assert table(buffer, *COLUMNS, n_step=3, gamma=0.5) == FIVE_STEPS


def test_returns_lengthen_as_interleaved_chunks_arrive():
    buffer, first_returns = prioritized(), []
    for t in range(5):
        ending = "terminated" if t == 4 else None
        buffer.add([chunk(t, t + 1, "other", base=50), chunk(t, t + 1, end=ending)])
        first_returns.append(table(buffer, *COLUMNS, n_step=3, gamma=0.5)[0][2])
    assert first_returns == [1, 1.5, 1.75, 1.75, 1.75]
    assert table(buffer, *COLUMNS, n_step=3, gamma=0.5)[:5] == FIVE_STEPS


def test_truncation_is_not_termination():
    buffer = prioritized()
    buffer.add(chunk(0, 2, end="truncated"))
    assert table(buffer, "obs", "terminateds", "truncateds") == [
        (0, False, False),
        (1, False, True),
    ]


@pytest.mark.parametrize("second", [chunk(3, 4), chunk(2, 3, base=7), chunk(2, 3, "other")])
def test_a_chunk_that_does_not_continue_starts_a_new_run(second):
    buffer = prioritized()
    buffer.add(chunk(0, 2))
    buffer.add(second)
    assert table(buffer, "obs", "new_obs", "n_step", n_step=5)[:2] == [(0, 2, 2), (1, 2, 1)]


def test_chunks_join_whatever_the_order_of_an_observations_keys():
    buffer = prioritized()
    obs = [{"a": 0, "b": 10}, {"b": 11, "a": 1}, {"b": 12, "a": 2}]
    for t in range(2):
        buffer.add(chunk(t, t + 1, observations=obs[t : t + 2]))
    assert table(buffer, "n_step", n_step=3, lookback=3) == [(1,), (2,)]


def test_a_last_step_that_rllib_dropped_is_reported():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    acted = {"a": 0, "b": 0}
    episode.add_env_step({"a": 1, "b": 1}, acted, acted)
    rest = episode.cut(1)
    rest.add_env_step({"a": 2}, acted, acted, terminateds={"__all__": True})
    with pytest.warns(UserWarning, match=r"\['b'\].*final observation"):
        prioritized().add([episode, rest])


def test_an_ending_that_arrives_without_a_step_is_kept():
    buffer = prioritized()
    buffer.add([chunk(0, 1), chunk(1, 1, end="terminated")])
    assert table(buffer, "obs", "terminateds") == [(0, True)]


def test_short_lived_agents_get_shortened_returns():
    buffer = prioritized()
    buffer.add(team([5, 2]))
    assert table(buffer, "obs", "n_step", module="m1", n_step=3) == [(100, 2), (101, 1)]


def test_a_range_of_n_step_includes_both_ends():
    buffer = prioritized()
    buffer.add(chunk(0, 9))
    assert table(buffer, "obs", "new_obs", "n_step", n_step=(1, 3))[:4] == [
        (0, 1, 1),
        (0, 2, 2),
        (0, 3, 3),
        (1, 2, 1),
    ]


def test_agents_that_share_a_module_all_keep_their_rows():
    buffer = prioritized(16)
    for _ in range(3):
        buffer.add(team([10, 10, 10], dict.fromkeys(range(3), "shared")))
    assert (len(buffer), buffer.get_num_timesteps("shared")) == (16, 48)
    assert len(buffer.priorities("shared")) == buffer.get_num_agent_timesteps() == 48
    assert {episode.agent_id for episode in buffer.sample(99)} == {0, 1, 2}


def test_an_agent_that_joins_on_a_chunks_last_step():
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent)
    episode.add_env_reset(observations={"a": 0})
    episode.add_env_step({"a": 1, "b": 10}, {"a": 0}, {"a": 1.0})
    rest = episode.cut(1)
    rest.add_env_step({"a": 2, "b": 11}, {"a": 0, "b": 0}, {"a": 2.0, "b": 3.0})
    buffer = prioritized()
    buffer.add(episode)
    assert buffer.get_module_ids() == ["a"]
    buffer.add(rest)
    assert table(buffer, "obs", "new_obs", "rewards", module="b") == [(10, 11, 3)]


@pytest.mark.parametrize("size", [1, 7, 100])
def test_an_endless_episode_keeps_its_newest_steps(size):
    buffer = prioritized(8)
    for t in range(0, 100, size):
        buffer.add(chunk(t, min(t + size, 100)))
    assert table(buffer, "obs", "new_obs") == [(t, t + 1) for t in range(92, 100)]
    assert buffer.get_num_episodes() == 1


def test_eviction_is_by_step_not_by_episode():
    buffer = prioritized(5)
    buffer.add([chunk(0, 3, "a", end="terminated"), chunk(0, 3, "b", base=10, end="terminated")])
    assert table(buffer, "obs") == [(1,), (2,), (10,), (11,), (12,)]


def test_a_module_whose_rows_are_all_evicted_is_left_out():
    buffer = prioritized(4)
    buffer.add([team([2, 2]), team([4])])
    assert {episode.module_id for episode in buffer.sample(5)} == {"m0"}
    assert buffer.sample(5, modules_to_sample=["m1"]) == []
    with pytest.raises(ValueError, match=r"'typo'.*\['m0', 'm1'\]"):
        buffer.sample(5, modules_to_sample=["typo"])
    assert (buffer.get_num_episodes("m1"), buffer.get_num_episodes_evicted("m1")) == (0, 1)


@each_class
def test_an_empty_buffer_gives_empty_samples(kind):
    buffer = kind()
    buffer.add([SingleAgentEpisode(), MultiAgentEpisode()])
    assert (buffer.sample(3), buffer.sample_batch(3).count, len(buffer)) == ([], 0, 0)


def nested(t):
    return {"image": np.full((2, 2), t, np.uint8), "pair": (np.float32(t), np.int64(t))}


@pytest.mark.parametrize("numpy", [False, True])
def test_nested_observations_infos_and_outputs_come_back_as_copies(numpy):
    space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (2,))])
    episode = chunk(
        0,
        1,
        observations=[nested(0), nested(1)],
        infos=[{"t": [0]}, {"t": [1]}],
        extra_model_outputs={"logp": [np.float32(-1)]},
        action_space=space,
    )
    episode = episode.to_numpy() if numpy else episode
    untouched = copy.deepcopy(episode)
    buffer = prioritized()
    buffer.add(episode)
    assert_same(episode.get_observations(), untouched.get_observations())
    buffer.set_state(buffer.get_state())
    for each in (episode, *buffer.sample(1, include_infos=True)):
        each.get_observations(0)["image"][:] = 9
        each.get_infos(1)["t"].clear()
    (full,) = buffer.sample(1, include_infos=True, include_extra_model_outputs=True)
    assert_same(full.get_observations(), [nested(0), nested(1)])
    assert full.get_infos() == [{"t": [0]}, {"t": [1]}]
    assert full.get_extra_model_outputs("logp") == [-1]
    assert full.action_space == space
    (bare,) = buffer.sample(1, to_numpy=True)
    assert (bare.get_infos(), list(bare.extra_model_outputs)) == ([{}, {}], ["weights", "n_step"])
    assert (bare.is_numpy, bare.agent_id, bare.module_id) == (True, None, None)


@pytest.mark.parametrize("request_", [{}, {"batch_length_T": 3, "lookback": 1}])
def test_a_sampled_episode_is_what_the_constructor_would_make(request_):
    spaces = {"observation_space": gym.spaces.Box(0, 9, ()), "action_space": gym.spaces.Discrete(9)}
    buffer = prioritized()
    buffer.add(chunk(0, 5, **spaces))
    for episode in buffer.sample(20, **request_):
        made = SingleAgentEpisode(
            episode.id_,
            **{
                n: getattr(episode, n).data for n in ("observations", "infos", "actions", "rewards")
            },
            extra_model_outputs={k: v.data for k, v in episode.extra_model_outputs.items()},
            t_started=episode.t_started,
            len_lookback_buffer=episode.rewards.lookback,
            **spaces,
        )
        for name in SingleAgentEpisode.__slots__:
            ours, theirs = getattr(episode, name), getattr(made, name)
            assert getattr(ours, "__dict__", ours) == getattr(theirs, "__dict__", theirs)


def test_an_observation_that_needs_a_wider_column_is_kept_whole():
    buffer = prioritized()
    buffer.add(chunk(0, 1, "a", observations=[1, 2]))
    buffer.add(chunk(0, 1, "b", observations=[3, 4.5]))
    assert table(buffer, "obs", "new_obs") == [(1, 2), (3, 4.5)]


def test_a_refused_add_changes_nothing():
    buffer = prioritized(4)
    buffer.add([chunk(0, 3), team([1])])
    before = buffer.get_state()
    bad = chunk(0, 1, "bad", observations=[np.zeros(3)] * 2, module_id="m0", agent_id=7)
    with pytest.raises(ValueError, match=r"module 'm0': column 'obs' has rows of shape \[3\]"):
        buffer.add([chunk(3, 6), bad])
    with pytest.raises(ValueError, match=r"module 'm0'.*weight"):
        buffer.add([chunk(3, 6), team([1])], weight={"m0": -1})
    with pytest.raises(ValueError, match="MultiAgentPrioritizedReplayBuffer"):
        buffer.add(SampleBatch({"obs": [1]}))
    assert buffer.get_state() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_step": (3, 1)}, "n_step"),
        ({"n_step": 2, "batch_length_T": 4}, "n_step must be 1"),
        ({"batch_size_B": 3}, "either"),
        ({"replay_mode": "together"}, "replay_mode"),
    ],
)
def test_bad_requests_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        prioritized().sample(1, **arguments)


def test_getters_and_metrics_agree_with_rllibs():
    ours, theirs = prioritized(), rllib.MultiAgentEpisodeReplayBuffer(100)
    for buffer in (ours, theirs):
        buffer.add([team([3, 2]), team([4, 1])])
        buffer.sample(8, n_step=1)
    for getter in ("num_episodes", "num_timesteps", "added_timesteps", "sampled_timesteps"):
        for module in (None, "m0", "m1"):
            assert getattr(ours, f"get_{getter}")(module) == getattr(theirs, f"get_{getter}")(
                module
            )
    assert ours.get_added_agent_timesteps() == theirs.get_added_agent_timesteps() == 10
    mine, reference = ours.get_metrics(), theirs.get_metrics()
    assert reference.keys() <= mine.keys()
    for key in ("num_env_steps_added", "num_episodes_added", "num_env_steps_sampled"):
        assert mine[key].peek() == reference[key].peek()
    assert {k: v.peek() for k, v in mine["num_agent_steps_added"].items()} == {"0": 7, "1": 3}
    ours.add(team([95]))
    evicted = ours.get_metrics()["num_module_steps_evicted"]
    assert {module: count.peek() for module, count in evicted.items()} == {"m0": 2, "m1": 2}


@pytest.mark.parametrize("collect", [set, iter, lambda own: dict.fromkeys(own).keys()])
def test_any_collection_of_chunks_is_added_and_joined(collect):
    """RLlib's offline algorithms pass a set."""
    whole = SingleAgentEpisode(
        observations=list(range(9)), actions=[0] * 8, rewards=[1.0] * 8, len_lookback_buffer=0
    )
    buffer = prioritized()
    buffer.add(collect([whole[t : t + 1] for t in range(8)]))
    assert buffer.sample_batch(200, n_step=8)["default_policy"]["n_step"].max() == 8
