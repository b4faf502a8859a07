"""What our DQN and SAC configs add to RLlib's."""

from typing import Any, Self

from ..batches.prioritized import MultiAgentPrioritizedReplayBuffer
from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.algorithms import is_frozen
from ..compat.buffer_types import buffer_class
from ..compat.frame_stacking import frames_stacked_by, leave_stacking_to_replay
from ..core import backend_of, options
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .draws import SET_BY_THE_LEARNER
from .run_config import RunConfig


class ReplayConfig(RunConfig):
    """Makes a DQN or SAC config default to this package's buffers, and validate their options.

    It must come before RLlib's config among the bases.
    """

    replay_buffer_config: dict[str, Any]

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.replay_buffer_config["type"] = MultiAgentPrioritizedEpisodeReplayBuffer

    def training(self, **kwargs: Any) -> Self:
        """As RLlib's. In `replay_buffer_config`, a short name as `type` means our class."""
        given = kwargs.get("replay_buffer_config")
        if isinstance(given, dict):
            if isinstance(given.get("type"), str):  # It may also be a Tune search space.
                kwargs["replay_buffer_config"] = given | {"type": buffer_class(given["type"])}
            # Remove the old value of each given key, under either spelling (`alpha` or
            # `prioritized_replay_alpha`). That includes the old `type`: if RLlib saw the type
            # change, it would drop all other keys.
            self.replay_buffer_config = {
                key: value
                for key, value in self.replay_buffer_config.items()
                if f"prioritized_replay_{key}" not in given
                and key.removeprefix("prioritized_replay_") not in given
            }
        super().training(**kwargs)
        return self

    def validate(self) -> None:
        self._check_settings()
        n_step = self.n_step
        is_range = isinstance(n_step, tuple) and self.enable_env_runner_and_connector_v2
        bounds = [options.integer("n_step", bound) for bound in (n_step if is_range else [n_step])]
        if is_range and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ValueError(f"n_step must be a number or (lowest, highest), got {n_step!r}")
        # RLlib's DQN compares `rollout_fragment_length` with it, which fails for a range.
        self.__dict__["n_step"] = bounds[-1]
        try:
            self._validate_for_buffer()
        finally:
            self.__dict__["n_step"] = n_step

    def _ignored_replay_settings(self) -> dict[str, str]:
        ignored = super()._ignored_replay_settings()
        ignored["replay_buffer_shards_colocated_with_driver"] = "Only Ape-X has shards."
        if self.enable_env_runner_and_connector_v2:
            ignored |= SET_BY_THE_LEARNER
            name = "worker_side_prioritization"
            if options.flag(name, self.replay_buffer_config.get(name) or False):
                ignored[name] = "Ape-X has it."
        return ignored

    def _validate_for_buffer(self) -> None:
        buffer = self.replay_buffer_config
        kind = buffer["type"] = buffer_class(buffer["type"])
        if self.enable_env_runner_and_connector_v2:
            if issubclass(kind, MultiAgentReplayBuffer):
                raise ValueError(
                    f"{kind.__name__} is for RLlib's old API stack. On the default stack, use "
                    "MultiAgentEpisodeReplayBuffer or MultiAgentPrioritizedEpisodeReplayBuffer"
                )
            if kind.__module__.startswith("ray."):  # RLlib takes its own classes only by name.
                self._validate_with(type=kind.__name__)
            else:
                super().validate()
            return
        if kind is MultiAgentPrioritizedEpisodeReplayBuffer:  # Our default, on the old stack.
            kind = buffer["type"] = MultiAgentPrioritizedReplayBuffer
        if not issubclass(kind, MultiAgentReplayBuffer):
            super().validate()
            return
        settings = backend_of(kind(**buffer)).settings
        if settings.priority_rule is not None and settings.storage_unit == "sequences":
            raise ValueError(
                "RLlib's old API stack cannot update the priorities of padded sequences. Use "
                "storage_unit='timesteps', or MultiAgentReplayBuffer"
            )
        if settings.lockstep and not is_frozen(self):
            # Policies have different numbers of rows, and RLlib's other optimizer would cut
            # them to the batch size and misalign their errors.
            self.simple_optimizer = True
        self._validate_with(replay_mode="independent", replay_sequence_length=1, replay_burn_in=0)

    def _validate_with(self, **stand_ins: Any) -> None:
        """Run RLlib's checks with `stand_ins` temporarily put into `replay_buffer_config`.

        RLlib would refuse the actual values, although the buffer supports them.
        """
        buffer, actual = self.replay_buffer_config, dict(self.replay_buffer_config)
        buffer.update(stand_ins)
        try:
            super().validate()
        finally:
            buffer.clear()
            buffer.update(actual)

    def build_env_to_module_connector(self, *args: Any, **kwargs: Any) -> Any:
        """As RLlib's. If it stacks frames, `episode_lookback_horizon` is raised to cover a stack.

        Runners cut their episodes after every few steps, and the agent would see zeros in the
        place of the frames that a cut drops. Each runner calls this on its own config.
        """
        pipeline = super().build_env_to_module_connector(*args, **kwargs)
        needed = frames_stacked_by(pipeline) - 1
        if needed > 1:
            self.__dict__["episode_lookback_horizon"] = max(self.episode_lookback_horizon, needed)
        return pipeline

    def build_learner_connector(self, *args: Any, **kwargs: Any) -> Any:
        """As RLlib's. With one of our buffers, replay takes over from `FrameStackingLearner`."""
        pipeline = super().build_learner_connector(*args, **kwargs)
        kind = buffer_class(self.replay_buffer_config["type"])
        if issubclass(kind, MultiAgentEpisodeReplayBuffer):
            leave_stacking_to_replay(pipeline)
        return pipeline

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        """As RLlib's. On the old stack, "auto" is at least `replay_sequence_length`."""
        length: int = super().get_rollout_fragment_length(worker_index)
        if self.rollout_fragment_length == "auto" and not self.enable_env_runner_and_connector_v2:
            wanted = self.replay_buffer_config.get("replay_sequence_length")
            return max(length, options.optional_integer("replay_sequence_length", wanted, 0) or 1)
        return length
