"""Turns a sample into `SingleAgentEpisode`s."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..core.data import select
from ..core.runs import OWNER, T
from ..plugin.episodes import EpisodeMaker
from .chunks import OUTPUT, TERMINATED, TRUNCATED
from .request import Request
from .sampling import Drawn
from .store import Store


def episodes(
    store: Store, sample: dict[Hashable, Drawn], request: Request, serial: int
) -> list[SingleAgentEpisode]:
    """An episode for each entry, module by module.

    The learner's connector regroups rows by episode id, so errors come back in this order only
    if each episode has ids of its own. Synchronized agents share a `multi_agent_episode_id`.
    """
    made: list[SingleAgentEpisode] = []
    for module, drawn in sample.items():
        make = EpisodeMaker(*store.spaces[module])
        contents = (_sequences if request.length else _transitions)(drawn, request, make)
        entries = drawn.about[:, OWNER], drawn.links[:, T], drawn.lengths, drawn.ending, drawn.draws
        for episode, owner, t, length, ending, draw in zip(
            contents, *(values.tolist() for values in entries), strict=True
        ):
            episode.id_ = f"{serial}_{len(made)}"
            episode.t_started, episode.t = t, t + length
            episode.is_terminated = bool(ending & TERMINATED)
            episode.is_truncated = bool(ending & TRUNCATED)
            episode.agent_id = store.owners.agents[owner]
            episode.module_id = episode.multi_agent_episode_id = None
            if episode.agent_id is not None or module != DEFAULT_MODULE_ID:
                shared_id = f"{serial}_step_{draw}" if request.synchronized else episode.id_
                episode.module_id, episode.multi_agent_episode_id = module, shared_id
            made.append(episode.to_numpy() if request.to_numpy else episode)
    return made


def _unbatched(values: Any) -> list[Any]:
    """A column as a list of rows."""
    if isinstance(values, dict):
        members = zip(*map(_unbatched, values.values()), strict=True)
        return [dict(zip(values, row, strict=True)) for row in members]
    if isinstance(values, tuple):
        return list(zip(*map(_unbatched, values), strict=True))
    return list(values)


def _transitions(
    drawn: Drawn, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    rows = {name: _unbatched(values) for name, values in drawn.data.items()}
    outputs = {name.removeprefix(OUTPUT): rows[name] for name in rows if name.startswith(OUTPUT)}
    outputs |= {"weights": list(drawn.weights), "n_step": rows["n_step"]}
    for i in range(len(drawn.ids)):
        yield make(
            [rows["obs"][i], rows["new_obs"][i]],
            [rows["infos"][i], rows["new_infos"][i]] if request.infos else [{}, {}],
            [rows["actions"][i]],
            [rows["rewards"][i]],
            {name: [values[i]] for name, values in outputs.items()},
            0,
        )


def _sequences(drawn: Drawn, request: Request, make: EpisodeMaker) -> Iterator[SingleAgentEpisode]:
    """A lookback whose rows are no longer held is zeros, as a recurrent state starts out."""
    lookbacks = np.minimum(drawn.links[:, T], request.lookback).tolist()
    for i, (lookback, length) in enumerate(zip(lookbacks, drawn.lengths.tolist(), strict=True)):
        span = slice(request.lookback - lookback, request.lookback + length + 1)
        rows = {name: _unbatched(select(values, (i, span))) for name, values in drawn.data.items()}
        outputs = {n.removeprefix(OUTPUT): rows[n][:-1] for n in rows if n.startswith(OUTPUT)}
        outputs["weights"] = [drawn.weights[i]] * (lookback + length)
        outputs["n_step"] = [1] * (lookback + length)
        infos = rows.get("infos") or [{} for _ in rows["obs"]]
        yield make(
            rows["obs"], infos, rows["actions"][:-1], rows["rewards"][:-1], outputs, lookback
        )
