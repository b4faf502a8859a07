"""Turns a sample into `SingleAgentEpisode`s."""

from collections.abc import Hashable, Iterator
from typing import Any, cast

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.episodes import EpisodeMaker
from ..core.common.nests import Data, select, unbatched
from ..core.runs.links import OWNER, STEP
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
        entries = (
            drawn.about[:, OWNER],
            drawn.links[:, STEP],
            drawn.lengths,
            drawn.ending,
            drawn.draws,
        )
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


def _transitions(
    drawn: Drawn, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    rows = {name: unbatched(values) for name, values in drawn.data.items()}
    outputs = {name.removeprefix(OUTPUT): rows[name] for name in rows if name.startswith(OUTPUT)}
    outputs |= {"weights": list(drawn.weights), "n_step": rows["n_step"]}
    for i in range(len(drawn.ids)):
        own = (
            [rows["obs"][i], rows["new_obs"][i]],
            [rows["infos"][i], rows["new_infos"][i]] if request.infos else [{}, {}],
            [rows["actions"][i]],
            [rows["rewards"][i]],
            {name: [values[i]] for name, values in outputs.items()},
        )
        yield make(*own, 0) if drawn.earlier is None else _looking_back(drawn, i, make, *own)


def _looking_back(drawn: Drawn, i: int, make: EpisodeMaker, *own: Any) -> SingleAgentEpisode:
    """Entry `i`, with the single steps before it as its lookback."""
    *columns, outputs = own
    grids = cast(Data, drawn.earlier)
    width = grids["rewards"].shape[1]
    count = min(drawn.links.item(i, STEP), width)
    rows = {
        name: unbatched(select(grid, np.s_[i, width - count :])) for name, grid in grids.items()
    }
    rows |= {OUTPUT + "n_step": [1] * count, OUTPUT + "weights": outputs["weights"] * count}
    rows.setdefault("infos", [{} for _ in range(count)])
    obs, infos, actions, rewards = (
        rows[name] + values
        for name, values in zip(("obs", "infos", "actions", "rewards"), columns, strict=True)
    )
    outputs = {name: rows[OUTPUT + name] + values for name, values in outputs.items()}
    return make(obs, infos, actions, rewards, outputs, count)


def _sequences(drawn: Drawn, request: Request, make: EpisodeMaker) -> Iterator[SingleAgentEpisode]:
    """A lookback whose rows are no longer held is zeros, as a recurrent state starts out."""
    lookbacks = np.minimum(drawn.links[:, STEP], request.lookback).tolist()
    for i, (lookback, length) in enumerate(zip(lookbacks, drawn.lengths.tolist(), strict=True)):
        span = slice(request.lookback - lookback, request.lookback + length + 1)
        rows = {name: unbatched(select(values, (i, span))) for name, values in drawn.data.items()}
        outputs = {n.removeprefix(OUTPUT): rows[n][:-1] for n in rows if n.startswith(OUTPUT)}
        outputs["weights"] = [drawn.weights[i]] * (lookback + length)
        outputs["n_step"] = [1] * (lookback + length)
        infos = rows.get("infos") or [{} for _ in rows["obs"]]
        yield make(
            rows["obs"], infos, rows["actions"][:-1], rows["rewards"][:-1], outputs, lookback
        )
