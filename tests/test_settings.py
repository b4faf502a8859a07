"""A setting takes effect, or is refused or warned about by name; and so does odd input."""

import inspect
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.spaces.repeated import Repeated

import rllib_mabuffers
from rllib_mabuffers import MultiAgentEpisodeReplayBuffer, MultiAgentReplayBuffer, load
from rllib_mabuffers.core.common import options

from .batches.helpers import CLASSES, P, prioritized, steps
from .episodes import helpers as episodes
from .episodes.helpers import chunk, table
from .helpers import assert_same
from .saving.specimens import SPECIMENS, WITH_FIXTURES


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(options.warn_once, "_given", set())


class Box:
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(0, 1, (1,))


ARGUMENTS = {
    "add": [steps([1])],
    "add_batch": [steps([1])],
    "add_sample": [[0, 0], [0], 0, [0, 0], False],
    "for_env": [5, Box],
    "num_steps_can_sample": [],
    "sample": [1],
    "sample_batch": [1],
}


def open_ended(owner):
    """The public methods, written in this package, that take any keyword."""
    for name in dir(owner):
        method = None if name.startswith("_") else getattr(type(owner), name, None)
        if inspect.isroutine(method) and method.__module__.startswith("rllib_mabuffers"):
            kinds = [each.kind for each in inspect.signature(method).parameters.values()]
            if inspect.Parameter.VAR_KEYWORD in kinds:
                yield name


def assert_named(call, *args, **kwargs):
    options.warn_once._given.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call(*args, **kwargs, no_such_keyword=1)
        except (TypeError, ValueError) as error:
            caught.append(error)
    assert "no_such_keyword" in " ".join(map(str, caught)), call


def assert_no_keyword_is_swallowed(specimen, tmp_path):
    buffer = specimen.used()
    needed = {name: specimen.options[name] for name in specimen.options.keys() & {"num_ensemble"}}
    if specimen.kind == "StepReplay":  # The keywords of `add` and `add_turn` are columns.
        assert sorted(open_ended(buffer)) == ["add", "add_turn", "batches", "for_env"]
        assert_named(buffer.batches, 1)
        assert_named(buffer.for_env, gym.make("CartPole-v1"), 5)
        buffer = None
    for owner in [buffer, *getattr(buffer, "replay_buffers", {}).values()]:
        for name in open_ended(owner):
            if (specimen.name, name) == ("sharded", "sample_batch"):  # It is refused altogether.
                continue
            assert_named(
                getattr(owner, name), *ARGUMENTS[name], **needed if name == "for_env" else {}
            )
    assert_named(getattr(rllib_mabuffers, specimen.kind), **specimen.options)
    specimen.used().save(tmp_path / "buffer")
    assert_named(load, tmp_path / "buffer")


@pytest.mark.filterwarnings("ignore:frame_stack=4 saves nothing", "ignore:.*not every batch")
@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda s: s.name)
def test_no_unknown_keyword_is_swallowed(specimen, tmp_path):
    assert_no_keyword_is_swallowed(specimen, tmp_path)


def test_no_other_public_callable_takes_any_keyword_unseen():
    """Algorithms and their configs hand keywords on to RLlib, which checks them."""
    walked = {getattr(rllib_mabuffers, specimen.kind) for specimen in WITH_FIXTURES} | {load}
    for public in {getattr(rllib_mabuffers, name) for name in rllib_mabuffers.__all__} - walked:
        if not (inspect.isclass(public) and "algorithms" in public.__module__):
            members = [public, *(m for n, m in vars(public).items() if n[0] != "_" and callable(m))]
            assert not any(inspect.getfullargspec(member).varkw for member in members)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prioritized().add(steps([1]), weights=5.0), "'weights'. Did you mean 'weight'"),
        (lambda: prioritized().sample(8, n_step=3), "n_step"),
        (lambda: prioritized(prioritized_replay="false"), "prioritized_replay"),
        (lambda: MultiAgentEpisodeReplayBuffer(prioritized_replay=True), "prioritized_replay"),
        (lambda: MultiAgentReplayBuffer(alpha=0.9), "alpha"),
        (lambda: MultiAgentReplayBuffer().add(steps([1]), 2.0), "weight"),
        (lambda: episodes.prioritized().sample(1, alpha=0), "alpha"),
        (lambda: episodes.prioritized().sample(1, min_batch_length_T=2), "min_batch_length_T"),
        (lambda: episodes.prioritized().sample(1, sample_episodes=False), "sample_episodes"),
    ],
)
def test_a_setting_without_effect_gets_one_warning(call, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call(), call()
    assert len(caught) == 1


def test_a_transition_has_the_lookback_that_is_asked_for():
    buffer = episodes.prioritized()
    buffer.add(episodes.team([9]))
    for episode in buffer.sample(40, lookback=3, n_step=3, include_ids=True):
        t = episode.t_started
        assert episode.observations.data == [*range(max(0, t - 3), t + 1), min(t + 3, 9)]
        assert episode.extra_model_outputs["t"].data == list(range(max(0, t - 3), t + 1))
        assert (len(episode), episode.get_rewards(0) > 1) == (1, t < 8)
    batch = buffer.sample_batch(40, lookback=1, n_step=3)["m0"]
    assert (batch["state_in"]["h"][:, 0] == batch["obs"]).all()


@pytest.mark.parametrize("kind", CLASSES[1:])
def test_arguments_may_be_given_by_position(kind):
    buffer = kind(alpha=1, **{"replay_ratio": 1} if kind is CLASSES[2] else {})
    buffer.add(steps([1]), 2.0)
    buffer.add_batch(steps([2]), 8.0)
    assert set(buffer.sample(99, None, 0.5)[P]["weights"]) == {1, 0.5}


@pytest.mark.parametrize("text", ["1.000", "1,000", "2.000.000"])
def test_a_number_with_grouped_digits_is_ambiguous(text):
    with pytest.raises(ValueError, match=r"capacity.*ambiguous"):
        prioritized(text)


@pytest.mark.parametrize("actions", [(1, "left"), (2**60 + 1, 0.5), (1, 0.5), ("a", "bc")], ids=str)
def test_the_result_does_not_depend_on_how_input_is_cut(actions):
    def outcome(*adds):
        buffer = episodes.prioritized()
        try:
            for add in adds:
                buffer.add(add)
        except ValueError as error:
            return "refused" if "'actions'" in str(error) else error
        return table(buffer, "obs", "actions")

    first, second = (chunk(t, t + 1, actions=[action]) for t, action in enumerate(actions))
    expected = (
        "refused" if actions[1] == "left" or actions[0] == 2**60 + 1 else [*enumerate(actions)]
    )
    whole = chunk(0, 2, actions=list(actions))
    assert outcome(first, second) == outcome([first, second]) == outcome(whole) == expected


def test_rewards_may_be_arrays_of_one():
    buffer = episodes.prioritized()
    buffer.add(chunk(0, 2, rewards=[0, np.array([0.5])]))
    assert table(buffer, "obs", "rewards") == [(0, 0), (1, 0.5)]


ENTITY = gym.spaces.Box(0, 9, (2,))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    "counts", [(2, 2, 2, 3, 1), (3, 1, 2, 2, 2), (2, 2, 3, 3, 3), (0, 0, 1, 1, 0)]
)
@pytest.mark.parametrize(
    ("form", "space"),
    [
        (np.array, None),
        (tuple, None),
        (tuple, gym.spaces.Sequence(ENTITY)),
        (np.array, gym.spaces.Sequence(ENTITY, stack=True)),
        (list, Repeated(ENTITY, 3)),
    ],
)
def test_observations_may_vary_in_size(together, counts, form, space):
    seen = [np.full((count, 2), t, np.float32) for t, count in enumerate(counts)]
    obs = [{"t": t, "entities": form(own)} for t, own in enumerate(seen)]
    space = space and gym.spaces.Dict(t=gym.spaces.Discrete(9), entities=space)
    chunks = [
        chunk(t, t + 1, observations=obs[t : t + 2], observation_space=space) for t in range(4)
    ]
    buffer = episodes.prioritized()
    for add in [chunks] if together else chunks:
        buffer.add(add)
    buffer.set_state(buffer.get_state())
    for episode in buffer.sample(30, n_step=2):
        first, last = episode.get_observations()
        assert last["t"] == min(first["t"] + 2, 4)
        for each in (first, last):
            assert np.array(each["entities"]).tolist() == seen[each["t"]].tolist()


def test_a_space_of_one_shape_allows_no_other():
    space, obs = gym.spaces.Box(0, 9, (2,)), [np.ones(2), np.ones(2), np.ones(3), np.ones(3)]
    buffer = episodes.prioritized()
    buffer.add(chunk(0, 1, observations=obs[:2], observation_space=space))
    for first in (1, 2):
        with pytest.raises(ValueError, match=r"'obs' has rows of"):
            buffer.add(
                chunk(0, 1, "b", observations=obs[first : first + 2], observation_space=space)
            )


@pytest.mark.parametrize(
    "tensor",
    [
        lambda values: torch.tensor(values, requires_grad=True),
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: list(torch.tensor(values, requires_grad=True)),
    ],
)
def test_torch_tensors_are_taken(tensor):
    batches, others = prioritized(), episodes.prioritized()
    batch = SampleBatch({"t": [0, 1]})
    batch["obs"] = tensor([2.0, 3.0])
    batches.add(batch, weight=tensor([4.0]))
    others.add(chunk(0, 2))
    for buffer in (batches, others):
        buffer.update_priorities({P: (torch.tensor([0]), tensor([0.5]))})
    assert (batches.priorities().tolist(), others.priorities().tolist()) == ([0.5, 4], [0.5, 1])
    assert set(batches.sample(99)[P]["obs"]) == {2, 3}
    others.sample(1)
    others.update_priorities(tensor([8.0]))
    assert 8 in others.priorities()


def test_ids_that_may_have_been_rounded_are_refused():
    buffer = prioritized(3000)
    buffer.add(steps(range(3000)))
    buffer.update_priorities({P: (np.float32([2999]), [5])})
    for ids in (np.float16([2999]), np.float32([2**24 + 1])):
        with pytest.raises(ValueError, match="rounded"):
            buffer.update_priorities({P: (ids, [5])})


def test_an_info_that_cannot_be_copied_is_left_out():
    buffer, infos = episodes.prioritized(), {"sim": threading.Lock(), "more": {"n": 1}}
    infos["more"]["lock"] = infos["sim"]
    with pytest.warns(UserWarning, match=r"\['sim', 'lock'\]") as caught:
        [buffer.add(chunk(t, t + 1, infos=[infos] * 2)) for t in range(2)]
    assert (len(caught), "sim" in infos) == (1, True)
    assert buffer.sample(1, include_infos=True)[0].get_infos() == [{"more": {"n": 1}}] * 2


def test_a_samples_weights_are_not_taken_for_priorities():
    old, new = prioritized(), prioritized()
    old.add(steps([1, 5], weights=[1, 5]))
    new.add(old.sample(30))
    assert set(new.priorities()) == {1}
    old, new = episodes.prioritized(), episodes.prioritized()
    old.add(chunk(0, 4, extra_model_outputs={"weights": [1, 5, 5, 5]}))
    new.add(old.sample(30))
    assert set(new.priorities()) == {1}
    with pytest.raises(ValueError, match="n_step"):
        new.add(old.sample(30, n_step=3))


def test_capacity_means_the_window_of_games(tmp_path):
    (games,) = (specimen for specimen in WITH_FIXTURES if specimen.name == "games")
    games.used().save(tmp_path / "games")
    assert load(tmp_path / "games", capacity=2).num_games() == 2


def test_a_name_of_the_buffers_own_is_refused_as_a_column():
    with pytest.raises(ValueError, match="'@begins' has a name that is reserved"):
        prioritized().add(steps([1], **{"@begins": [1]}))
    buffer = prioritized()
    buffer.add(steps([1], **{"@mine": [7]}))
    assert_same(buffer.sample(1)[P]["@mine"], np.array([7]))
