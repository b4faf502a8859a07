"""Turns a sample into `SingleAgentEpisode`s."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.chunks import OUTPUT
from ..compat.episodes import EpisodeMaker
from ..compat.frame_stacking import stacked
from ..compat.light_episodes import LightEpisode, Transitions
from ..core import Data, Sources, WindowSample, nests
from .request import Request


def to_episodes(
    sources: Sources,
    samples: Mapping[Hashable, WindowSample],
    request: Request,
    serial: int,
    stack: int,
) -> list[SingleAgentEpisode]:
    """An episode for each sampled transition or sequence, module by module.

    The learner's connector regroups rows by episode id, so errors come back in this order only
    if each episode has ids of its own. Synchronized agents share a `multi_agent_episode_id`.
    """
    made: list[SingleAgentEpisode] = []
    for module, sample in samples.items():
        seen, actions = sources.spaces[module]
        make = EpisodeMaker(stacked(seen, stack), actions)
        contents = (_sequences if request.window.length else _transitions)(sample, request, make)
        entries = sample.t, sample.lengths, sample.terminated, sample.truncated, sample.draws
        for episode, agent, t, length, terminated, truncated, draw in zip(
            contents,
            sources.agents(sample.owners),
            *(own.tolist() for own in entries),
            strict=True,
        ):
            episode.id_, episode.agent_id = f"{serial}_{len(made)}", agent
            episode.t_started, episode.t = t, t + length
            episode.is_terminated, episode.is_truncated = terminated, truncated
            episode.module_id = episode.multi_agent_episode_id = None
            if episode.agent_id is not None or module != DEFAULT_MODULE_ID:
                shared_id = f"{serial}_step_{draw}" if request.window.synchronized else episode.id_
                episode.module_id, episode.multi_agent_episode_id = module, shared_id
            made.append(episode.to_numpy() if request.to_numpy else episode)
    return made


def _transitions(
    sample: WindowSample, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    rows = {name: nests.unbatched(values) for name, values in sample.data.items()}
    outputs = {name.removeprefix(OUTPUT): rows[name] for name in rows if name.startswith(OUTPUT)}
    outputs |= {"weights": list(sample.weights), "n_step": list(sample.horizons)}
    following = {name: nests.unbatched(values) for name, values in sample.following.items()}
    infos = (rows["infos"], following["infos"]) if request.infos else None
    shared = Transitions(
        make, rows["obs"], following["obs"], rows["actions"], rows["rewards"], infos, outputs
    )
    for i in range(len(sample.ids)):
        if sample.earlier is None:
            yield LightEpisode(shared, i)
        else:
            yield _with_lookback(sample, i, make, *shared.lists(i))


def _with_lookback(
    sample: WindowSample, i: int, make: EpisodeMaker, *own: Any
) -> SingleAgentEpisode:
    """Transition `i` as an episode, with the single steps before it as its lookback."""
    *columns, outputs = own
    grids = cast(Data, sample.earlier)
    width = grids["rewards"].shape[1]
    count = min(sample.t.item(i), width)
    rows = {
        name: nests.unbatched(nests.select(grid, np.s_[i, width - count :]))
        for name, grid in grids.items()
    }
    rows |= {OUTPUT + "n_step": [1] * count, OUTPUT + "weights": outputs["weights"] * count}
    rows.setdefault("infos", [{} for _ in range(count)])
    obs, infos, actions, rewards = (
        rows[name] + values
        for name, values in zip(("obs", "infos", "actions", "rewards"), columns, strict=True)
    )
    outputs = {name: rows[OUTPUT + name] + values for name, values in outputs.items()}
    return make(obs, infos, actions, rewards, outputs, count)


def _sequences(
    sample: WindowSample, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    """An episode for each sequence. Evicted lookback rows are zeros, like an initial state."""
    lookbacks = np.minimum(sample.t, request.window.lookback).tolist()
    for i, (lookback, length) in enumerate(zip(lookbacks, sample.lengths.tolist(), strict=True)):
        span = slice(request.window.lookback - lookback, request.window.lookback + length + 1)
        rows = {
            name: nests.unbatched(nests.select(values, (i, span)))
            for name, values in sample.data.items()
        }
        outputs = {n.removeprefix(OUTPUT): rows[n][:-1] for n in rows if n.startswith(OUTPUT)}
        outputs["weights"] = [sample.weights[i]] * (lookback + length)
        outputs["n_step"] = [1] * (lookback + length)
        infos = rows.get("infos") or [{} for _ in rows["obs"]]
        yield make(
            rows["obs"], infos, rows["actions"][:-1], rows["rewards"][:-1], outputs, lookback
        )
