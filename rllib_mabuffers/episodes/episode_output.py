"""Turns a sample into `SingleAgentEpisode`s."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.chunks import OUTPUT
from ..compat.episodes import EpisodeMaker
from ..compat.frame_stacking import stacked
from ..compat.light_episodes import LightEpisode, Transitions
from ..core import Array, Part, Sample, nests
from ..datasets.contents import end_flags
from .request import Request


def to_episodes(
    samples: Mapping[Hashable, Sample],
    spaces: Mapping[Hashable, tuple[Any, Any]],
    request: Request,
    serial: int,
    stack: int,
) -> list[SingleAgentEpisode]:
    """An episode for each sampled transition or sequence, module by module.

    The learner's connector regroups rows by episode id, so errors come back in this order only
    if each episode has ids of its own. Synchronized agents share a `multi_agent_episode_id`.
    """
    made: list[SingleAgentEpisode] = []
    is_synchronized = request.query.layout == "steps"
    for module, sample in samples.items():
        part, (seen, actions) = sample.parts[module], spaces[module]
        make = EpisodeMaker(stacked(seen, stack), actions)
        read = _sequences if part.has_sequences else _transitions
        contents = read(part, sample.for_rows(module, sample.weights), request, make)
        lengths = part.lengths if part.has_sequences else np.ones_like(part.t)
        draws = sample.for_rows(module, np.arange(len(sample.ids)))
        facts = part.agents, part.t, lengths, *end_flags(part.endings).values(), draws
        for episode, agent, t, length, terminated, truncated, draw in zip(
            contents, *(values.tolist() for values in facts), strict=True
        ):
            episode.id_, episode.agent_id = f"{serial}_{len(made)}", agent
            episode.t_started, episode.t = t, t + length
            episode.is_terminated, episode.is_truncated = terminated, truncated
            episode.module_id = episode.multi_agent_episode_id = None
            if episode.agent_id is not None or module != DEFAULT_MODULE_ID:
                shared_id = f"{serial}_step_{draw}" if is_synchronized else episode.id_
                episode.module_id, episode.multi_agent_episode_id = module, shared_id
            made.append(episode.to_numpy() if request.to_numpy else episode)
    return made


def _transitions(
    part: Part, weights: Array, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    rows = {name: nests.unbatched(values) for name, values in part.data.items()}
    outputs = {name.removeprefix(OUTPUT): rows[name] for name in rows if name.startswith(OUTPUT)}
    outputs |= {"weights": list(weights), "n_step": list(part.lengths)}
    following = {name: nests.unbatched(values) for name, values in part.following.items()}
    infos = (rows["infos"], following["infos"]) if request.infos else None
    shared = Transitions(
        make, rows["obs"], following["obs"], rows["actions"], rows["rewards"], infos, outputs
    )
    for i in range(len(part.ids)):
        if not part.earlier:
            yield LightEpisode(shared, i)
        else:
            yield _with_lookback(part, i, make, *shared.lists(i))


def _with_lookback(part: Part, i: int, make: EpisodeMaker, *lists: Any) -> SingleAgentEpisode:
    """Transition `i` as an episode, with the single steps before it as its lookback."""
    *columns, outputs = lists
    grids = part.earlier
    width = grids["rewards"].shape[1]
    count = min(part.t.item(i), width)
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
    part: Part, weights: Array, request: Request, make: EpisodeMaker
) -> Iterator[SingleAgentEpisode]:
    """An episode for each sequence. Evicted lookback rows are zeros, like an initial state."""
    lookbacks = np.minimum(part.t, request.query.lookback).tolist()
    for i, (lookback, length) in enumerate(zip(lookbacks, part.lengths.tolist(), strict=True)):
        span = slice(request.query.lookback - lookback, request.query.lookback + length + 1)
        rows = {
            name: nests.unbatched(nests.select(values, (i, span)))
            for name, values in part.data.items()
        }
        outputs = {n.removeprefix(OUTPUT): rows[n][:-1] for n in rows if n.startswith(OUTPUT)}
        outputs["weights"] = [weights[i]] * (lookback + length)
        outputs["n_step"] = [1] * (lookback + length)
        infos = rows.get("infos") or [{} for _ in rows["obs"]]
        yield make(
            rows["obs"], infos, rows["actions"][:-1], rows["rewards"][:-1], outputs, lookback
        )
