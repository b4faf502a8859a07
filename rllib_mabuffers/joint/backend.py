"""What a buffer's backend needs in order to give joint samples."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..core import Backend, Data, JointSample, Trajectories, Window, options
from .output import Agents, to_columns


class JointBackend(Backend):
    """A backend with `trajectories`. Its methods expect the caller to hold `guard.lock`."""

    trajectories: Trajectories

    def joint_columns(
        self, count: int, window: Window, sequences: bool, agents: Any, beta: Any
    ) -> Data:
        """A joint sample as users get it."""
        sample, agents = self.sample_joint(count, window, sequences, agents, beta)
        return to_columns(sample, agents, self._named)

    def sample_joint(
        self, count: int, window: Window, sequences: bool, agents: Any, beta: Any
    ) -> tuple[JointSample, Agents]:
        """A joint sample and the agents in its slots. `agents` and `beta` are still unchecked."""
        trajectories, beta = self.trajectories, self.beta(beta)
        self._prepare_joint(sequences)
        agents = self._slots(parse_agents(agents))
        teams = agents if isinstance(agents, Mapping) else {None: agents or [None]}
        draw = trajectories.joint.sequences if sequences else trajectories.joint.transitions
        return draw(self.rng, count, beta, window._replace(reads=self._reads), teams), agents

    def has_whole_episode(self) -> bool:
        """Whether sequences can be drawn without a length. It warns if waiting may not help."""
        self._prepare_joint(True)
        trajectories = self.trajectories
        found = trajectories.joint.count_whole_episodes() > 0
        if not found and trajectories.table.ids.start:
            trajectories.factory.warn(
                "no whole episode",
                "The buffer is full, but holds no whole episode to sample. Raise its capacity, or "
                "sample windows.",
            )
        return found

    def update_joint(self, batch_indexes: Any, errors: Any) -> None:
        self.trajectories.joint.update(batch_indexes, errors, self.trajectories.open_episodes)

    def _prepare_joint(self, sequences: bool) -> None:
        """Refuse a buffer that cannot give a joint sample now, or bring its index up to date."""
        if not len(self.trajectories.table):
            raise ValueError("the buffer is empty: add steps before sampling")
        if sequences:
            self.trajectories.joint.refresh(self.trajectories.open_episodes)

    def _slots(self, asked: Agents) -> Agents:
        """The checked agents, or by default the buffer's own."""
        raise NotImplementedError

    def _reads(self, column: str) -> bool:
        """Whether a sample has this further column."""
        return True

    def _named(self, data: Data) -> Data:
        """Stored columns under their public names."""
        return data


def parse_agents(agents: Any) -> Agents:
    """`agents` as a list of distinct ids, a dict of such lists, or None."""
    if isinstance(agents, Mapping) and agents:
        return {team: agent_list([] if own is None else own) or [] for team, own in agents.items()}
    return agent_list(agents)


def agent_list(agents: Any) -> list[Hashable] | None:
    """`agents` as a list of distinct ids, or None."""
    ids = options.optional_ids("agents", agents)
    if isinstance(agents, Mapping) or (ids is not None and not len(set(ids)) == len(ids) > 0):
        raise ValueError(f"agents must be a list of one or more distinct ids, got {agents!r}")
    return ids


def everyone(agents: Agents) -> list[Hashable]:
    """The agents of all groups."""
    lists = agents.values() if isinstance(agents, Mapping) else [agents or []]
    return [agent for own in lists for agent in own]
