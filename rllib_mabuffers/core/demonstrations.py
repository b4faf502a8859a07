"""A mixture of two sets of trajectories: a buffer's own, and demonstrations that always stay.

A fixed share of each sample comes from the demonstrations, or all of it where nothing else can be
drawn. Each source has its own priorities and normalises its own weights. As in any `Mixture`, the
high bits of an id name its source. Owners and episode numbers are marked in the same way.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from .common.nests import Array, as_array, join, leaves, map_leaves, row_shape
from .joint.sampler import JointSample, Teams
from .joint.teams import TeamSample
from .mixture import ID_BITS, Mixture
from .runs.links import EPISODE, OWNER
from .runs.window import Window
from .selection.priorities import flat_update
from .trajectories import Trajectories
from .windows import WindowSample

_SHOWN = 1 << ID_BITS
Samples = dict[Hashable, WindowSample]


def is_demonstration(ids: Array) -> Array:
    return np.asarray(ids >> ID_BITS == 1)


class Sources:
    """Samples and updates `own` trajectories together with the `shown` ones, if there are any."""

    def __init__(self, own: Trajectories, shown: Trajectories | None, share: float) -> None:
        self.own, self.shown, self._share = own, shown, share
        self.all = [own] if shown is None else [own, shown]

    @property
    def known_groups(self) -> list[Hashable]:
        return list(dict.fromkeys(key for each in self.all for key in each.known_groups))

    def knows(self, group: Hashable) -> bool:
        """Whether `group` is among `known_groups`, at a cost that does not grow with them."""
        return any(group in each.known_groups for each in self.all)

    @property
    def held_agents(self) -> list[Hashable]:
        return list(dict.fromkeys(agent for each in self.all for agent in each.held_agents))

    @property
    def spaces(self) -> Mapping[Hashable, tuple[Any, Any]]:
        """The spaces of each group that has rows."""
        return self.own.spaces if self.shown is None else self.shown.spaces | self.own.spaces

    def groups_of(self, agent: Hashable) -> list[Hashable]:
        return list(dict.fromkeys(key for each in self.all for key in each.groups_of(agent)))

    def agents(self, owners: Array) -> list[Hashable]:
        """The agent ids for a sample's `owners`."""
        if self.shown is None:
            return self.own.agents(owners)
        shown = is_demonstration(owners)  # They come last.
        return self.own.agents(owners[~shown]) + self.shown.agents(owners[shown] - _SHOWN)

    def sample(
        self, rng: np.random.Generator, steps: int, beta: float,
        window: Window, groups: Collection[Hashable] | None,
    ) -> tuple[Samples, Samples]:  # fmt: skip
        """As `Trajectories.sample`. Also returns the part that is not from demonstrations."""
        if self.shown is None:
            own = self.own.sample(rng, steps, beta, window, groups)
            return own, own
        held = [[g for g in each.held_groups if groups is None or g in groups] for each in self.all]
        shown_steps = Mixture.part_of(steps, self._share, rng)
        parts: list[Samples] = [{}, {}]
        for source, share in enumerate((steps - shown_steps, shown_steps)):
            other = set(held[1 - source])
            is_mixed = set(held[source]) if window.synchronized and other else other
            mixed = [g for g in held[source] if g in is_mixed]
            alone = [g for g in held[source] if g not in is_mixed]
            for keys, count in ((mixed, share), (alone, steps)):
                if keys and count:
                    parts[source] |= self.all[source].sample(rng, count, beta, window, keys)
        own, joined = parts[0], dict(parts[0])
        first_draw = max((int(sample.draws.max()) + 1 for sample in own.values()), default=0)
        for key, sample in parts[1].items():
            sample.about[:, [OWNER, EPISODE]] += _SHOWN
            shown = sample._replace(ids=sample.ids + _SHOWN, draws=sample.draws + first_draw)
            joined[key] = _joined_windows(own[key], shown, window) if key in own else shown
        return joined, own

    def sample_joint(
        self, rng: np.random.Generator, count: int, beta: float,
        window: Window, sequences: bool, teams: Teams,
    ) -> JointSample:  # fmt: skip
        """As `JointSampler.sequences` or `transitions`. The samplers must have been refreshed."""

        def draw(source: Trajectories, entries: int) -> JointSample:
            method = source.joint.sequences if sequences else source.joint.transitions
            return method(rng, entries, beta, window, teams)

        if self.shown is None:
            return draw(self.own, count)
        whole = sequences and not window.length
        is_ready = self.own.joint.count_whole_episodes() if whole else len(self.own.table)
        shown_count = Mixture.part_of(count, self._share, rng) if is_ready else count
        if count and not shown_count:
            return draw(self.own, count)
        shown = draw(self.shown, shown_count)
        shown = shown._replace(ids=shown.ids + _SHOWN)
        if shown_count == count:
            return shown
        samples = [draw(self.own, count - shown_count), shown]
        if whole:
            width = max(sample.loss_mask.shape[1] for sample in samples)
            for n, source in enumerate(self.all):
                samples[n] = _widened(samples[n], width)
                source.joint.recent.widen(width)
        return _joined_teams(*samples)

    def update(self, updates: Mapping[Hashable, Any], counted: Callable[[Array], Array]) -> None:
        """As `Table.update`, for both sources or neither."""
        if self.shown is None:
            self.own.table.update(updates, counted)
            return
        own = self.own.table.stage_update(
            updates, lambda ids: counted(ids) & ~is_demonstration(ids)
        )
        untagged = {}
        for group, (ids, errors) in zip(updates, map(flat_update, updates.values()), strict=True):
            if (shown := is_demonstration(ids)).any():
                untagged[group] = ids[shown] - _SHOWN, errors[shown]
        self.shown.table.update(untagged)
        self.own.table.commit_update({key: pair for key, pair in own.items() if len(pair[0])})

    def update_joint(self, ids: Any, errors: Any) -> None:
        """Set priorities from the errors on a joint sample, for both sources or neither."""
        if self.shown is None:
            self.own.joint.stage_update(ids, errors, self.own.open_episodes)()
            return
        ids, flat_errors = flat_update((ids, errors))
        shape = as_array(errors).shape
        if len(shape) > 1 and len(ids):
            ids, flat_errors = ids[:: len(ids) // shape[0]], flat_errors.reshape(shape)
        shown = is_demonstration(ids)
        commits = [
            source.joint.stage_update(ids[own] - tag, flat_errors[own], source.open_episodes)
            for source, own, tag in ((self.own, ~shown, 0), (self.shown, shown, _SHOWN))
            if own.any()
        ]
        for commit in commits:
            commit()


def _joined_windows(own: WindowSample, shown: WindowSample, window: Window) -> WindowSample:
    if window.length:
        longest = max(own.lengths.max(), shown.lengths.max())
        own, shown = (
            each._replace(data=_padded(each.data, longest - each.lengths.max()))
            for each in (own, shown)
        )
    return WindowSample._make(map(_joined, own, shown))


def _joined_teams(own: JointSample, shown: JointSample) -> JointSample:
    if (own.state is None) != (shown.state is None):
        raise ValueError("demonstrations and other steps must both have a state, or neither")
    by_team = {
        name: TeamSample._make(map(_joined, team, shown.by_team[name]))
        for name, team in own.by_team.items()
    }
    ids, weights, *others = map(_joined, own[:2] + own[3:], shown[:2] + shown[3:])
    return JointSample(ids, weights, by_team, *others)


def _joined(own: Any, shown: Any, name: Any = None) -> Any:
    """Two arrays or nests end to end. A column that one of them lacks is zeros there."""
    if own is None or (isinstance(own, dict) and not own):
        return own
    if isinstance(own, dict) and isinstance(shown, dict):
        sizes = [len(next(leaves(each))) for each in (own, shown)]
        own, shown = (
            {name: _zeros(values, size) for name, values in other.items() if name not in each}
            | each
            for each, other, size in zip((own, shown), (shown, own), sizes, strict=True)
        )
        return {key: _joined(values, shown[key], key) for key, values in own.items()}
    if row_shape(own) != row_shape(shown):
        raise ValueError(
            f"the demonstrations do not fit: in a sample their {name or 'state'} would have the "
            f"shape {row_shape(shown)} after the batch axis, and the other steps' {row_shape(own)}"
        )
    return map_leaves(_joined_arrays, own, shown)


def _joined_arrays(own: Array, shown: Array) -> Array:
    """Floats take the width of the buffer's own, which is what the networks expect."""
    if own.dtype.kind == shown.dtype.kind == "f":
        return np.concatenate([own, shown], dtype=own.dtype)
    return join([own, shown])


def _zeros(like: Any, count: int) -> Any:
    return map_leaves(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), like)


def _widened(sample: JointSample, width: int) -> JointSample:
    """A sample of sequences, padded to `width` steps."""
    steps = width - sample.loss_mask.shape[1]
    by_team = {
        name: TeamSample._make(_padded(own, steps) for own in team)
        for name, team in sample.by_team.items()
    }
    state, mask = _padded(sample.state, steps), _padded(sample.loss_mask, steps)
    return sample._replace(by_team=by_team, state=state, loss_mask=mask)


def _padded(grids: Any, steps: int) -> Any:
    def pad(leaf: Array) -> Array:
        return np.concatenate([leaf, np.zeros((len(leaf), steps, *leaf.shape[2:]), leaf.dtype)], 1)

    return grids if grids is None or not steps else map_leaves(pad, grids)
