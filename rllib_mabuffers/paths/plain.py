"""`PathReplayBuffer`, on which the ensemble buffer builds."""

import math
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ..core import Buffer, Data, Schema, nests, options, refusals
from .backend import PathBackend, PathSettings
from .fields import Field

_Self = TypeVar("_Self", bound="PathReplayBuffer")

_PATH_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals")


class PathReplayBuffer(Buffer[PathBackend]):
    """Uniform replay of transitions, behind rlkit's `ReplayBuffer` interface.

    Args:
        max_replay_buffer_size: The steps that are held. The oldest leave first.
        observation_dim: The numbers in an observation, which is stored flat. By default
            observations keep the shape of the first, and may be dicts.
        action_dim: The same for actions.
        env_info_sizes: The keys of `env_info` that batches carry, and the size of each.
        seed: Makes batches repeatable. By default it comes from NumPy's global generator.
        one_hot: Which of "observations" and "actions" arrive as whole numbers and are stored
            one-hot, each with its lowest value. `for_env` sets it.
        replace: False makes the rows of a batch distinct, once enough are held.
        log_dir: The folder under which `save_buffer` writes.

    Example:
        >>> buffer = PathReplayBuffer(1000)
        >>> buffer.add_sample([0.0, 1.0], [0.5], 1.0, [1.0, 2.0], False)
        >>> batch = buffer.random_batch(8)
        >>> batch["observations"].shape, batch["rewards"].shape
        ((8, 2), (8, 1))
    """

    _own_keys: tuple[str, ...] = ()
    """What a subclass adds to batches."""
    _own_options: tuple[str, ...] = ()

    def __init__(
        self,
        max_replay_buffer_size: int | float | str,
        observation_dim: int | None = None,
        action_dim: int | None = None,
        env_info_sizes: Mapping[str, int] | None = None,
        seed: int | None = None,
        *,
        one_hot: Mapping[str, int] | None = None,
        replace: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        **unknown: Any,
    ) -> None:
        capacity = options.integer("max_replay_buffer_size", max_replay_buffer_size)
        observation_dim = options.optional_integer("observation_dim", observation_dim)
        action_dim = options.optional_integer("action_dim", action_dim)
        sizes = _integers("env_info_sizes", env_info_sizes, 1)
        firsts = _integers("one_hot", one_hot, -(2**63))
        for key in sizes:
            if key in (*_PATH_KEYS, *self._own_keys):
                raise ValueError(f"env_info_sizes cannot have {key!r}, which every batch has")
        dims = {"observations": observation_dim, "actions": action_dim}
        for key in firsts:
            if dims.get(key) is None:
                raise ValueError(
                    "one_hot takes 'observations' with observation_dim and 'actions' with "
                    f"action_dim, got {key!r}"
                )
        observations, actions = (
            Field(key, dim, "one-hot", firsts[key]) if key in firsts else Field(key, dim)
            for key, dim in dims.items()
        )
        if observation_dim is None:
            observations = observations._replace(kind="array or dict")
        self._fields = (
            observations,
            actions,
            Field("rewards", 1, "float"),
            observations._replace(name="next_observations"),
            Field("terminals", 1, "flag"),
        )
        self._info_fields = [Field(key, size, "float") for key, size in sizes.items()]
        settings = PathSettings(
            max_replay_buffer_size=capacity,
            observation_dim=observation_dim,
            action_dim=action_dim,
            env_info_sizes=sizes,
            one_hot=firsts,
            replace=options.flag("replace", replace),
            log_dir=options.optional_path("log_dir", log_dir),
        )
        widths = {field.name: field.width for field in (*self._fields, *self._info_fields)}
        backend = self._backend = PathBackend(type(self), settings, seed, widths)
        options.warn_of_unknown(backend.class_name, unknown, [*backend.options, *self._own_options])

    @classmethod
    def for_env(
        cls: type[_Self],
        size: int | float | str | None = None,
        env: Any = None,
        env_info_sizes: Mapping[str, int] | None = None,
        *,
        max_replay_buffer_size: int | float | str | None = None,
        **kwargs: Any,
    ) -> _Self:
        """A buffer of `size` steps for the spaces of a Gym or Gymnasium environment.

        `max_replay_buffer_size` is rlkit's name for `size`. Discrete actions and observations are
        stored one-hot, and Dict observations as they come. `env_info_sizes` defaults to
        `env.info_sizes`, if there is one. Other keywords go to the constructor.
        """
        if size is None:
            size = max_replay_buffer_size
        elif max_replay_buffer_size is not None:
            raise ValueError(
                "size and max_replay_buffer_size are the same option; give one of them"
            )
        if size is None:
            raise ValueError("for_env needs max_replay_buffer_size, the steps that are held")
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise ValueError(f"env must have an observation_space and an action_space, got {env!r}")
        dims, one_hot = [], {}
        for key, space in (("observations", env.observation_space), ("actions", env.action_space)):
            shape = getattr(space, "shape", None)
            if hasattr(space, "n") and not shape:  # MultiBinary has an `n` too.
                dims.append(int(space.n))
                one_hot[key] = int(getattr(space, "start", 0))
            elif isinstance(getattr(space, "spaces", None), Mapping):
                if key == "actions":
                    raise ValueError(
                        "'actions' has a Dict space, expected arrays; flatten it first"
                    )
                dims.append(0)
            else:
                dims.append(getattr(space, "flat_dim", 0) if shape is None else math.prod(shape))
        if env_info_sizes is None:
            env_info_sizes = getattr(env, "info_sizes", None)
        observation_dim, action_dim = (dim or None for dim in dims)
        return cls(size, observation_dim, action_dim, env_info_sizes, one_hot=one_hot, **kwargs)

    def add_sample(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminal: Any,
        **kwargs: Any,
    ) -> None:
        """Store a copy of one step. It reads rlkit's `env_info`, but not its `agent_info`."""
        given = (observation, action, reward, next_observation, terminal)
        self._store(self._read_step(given, kwargs), 1)

    def add_path(self, path: Mapping[str, Any]) -> None:
        """Store a copy of a path's steps, in one write. It needs no `terminate_episode`.

        If anything is wrong, such as a list of another length, a `ValueError` names the key and
        nothing is stored.
        """
        data, count = self._read_path(path)
        if count:
            self._store(data, count)

    def add_paths(self, paths: Iterable[Mapping[str, Any]]) -> None:
        """Store several paths in order, or none of them if one is refused."""
        if isinstance(paths, Mapping):
            raise ValueError("expected a list of paths, got a dict; add_path takes one path")
        pieces = []
        for number, path in enumerate(paths):
            try:
                data, count = self._read_path(path)
            except ValueError as error:
                raise refusals.located(f"path {number}", error) from None
            if count:
                pieces.append((data, count))
        if pieces:
            self._store_all(pieces)

    def terminate_episode(self) -> None:
        """Each transition stands alone, so the end of an episode changes nothing."""

    @refusals.within_memory("batch_size")
    def random_batch(self, batch_size: int) -> Data:
        """`batch_size` transitions, drawn uniformly, with replacement unless `replace=False`."""
        return self._backend.sample(options.count("batch_size", batch_size, 0))

    def num_steps_can_sample(self, **kwargs: Any) -> int:
        """The steps held."""
        options.warn_of_unknown("num_steps_can_sample", kwargs, ())
        return len(self._backend)

    def get_diagnostics(self) -> OrderedDict[str, int]:
        """Figures for rlkit's log: `size`, the steps held."""
        return OrderedDict(size=self.num_steps_can_sample())

    def get_snapshot(self) -> dict[str, Any]:
        """Nothing, since rlkit pickles this every epoch. `save` keeps the contents."""
        return {}

    def end_epoch(self, epoch: int) -> None:
        """Nothing is counted by epoch, so the end of one changes nothing."""

    def clear(self) -> None:
        """Drop every step. The options stay, and the random generator goes on."""
        self._backend.clear()

    def save_buffer(self, epoch: int) -> None:
        """Write a snapshot to ``log_dir/buffer/EPOCH.zip``, creating the folder if need be."""
        self.save(self._epoch_path(epoch))

    def load_buffer(self, epoch: int) -> None:
        """Replace the contents and the random state with those that `save_buffer` wrote."""
        self._backend.load(self._epoch_path(epoch), allow_pickle=False)

    def _epoch_path(self, epoch: int) -> str:
        if (log_dir := self._backend.settings.log_dir) is None:
            raise ValueError("save_buffer and load_buffer need a buffer that was given log_dir")
        # rlkit counts the epochs of offline training up from below 0.
        return os.path.join(log_dir, "buffer", f"{options.integer('epoch', epoch, -(2**63))}.zip")

    def _read_step(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Data:
        options.warn_of_unknown("add_sample", keywords, ("env_info", "agent_info"))
        env_info = keywords.get("env_info")
        data = {f.name: f.step(value) for f, value in zip(self._fields, given, strict=True)}
        for field in self._info_fields:
            data[field.name] = field.step(_entries("env_info", [env_info], field.name)[0])
        _check_observations(data)
        return data

    def _read_path(self, path: Mapping[str, Any]) -> tuple[Data, int]:
        if type(path) is not dict and not isinstance(path, Mapping):
            raise ValueError(f"expected a path, which is a dict, got {type(path).__name__}")
        count = _length(path, "observations")
        optional = ("agent_infos", "env_infos", *self._own_keys)
        for key in (*_PATH_KEYS[1:], *(key for key in optional if path.get(key) is not None)):
            if (length := _length(path, key)) != count:
                raise ValueError(f"{key!r} has {length} steps, expected {count} as 'observations'")
        if not count:
            return {}, 0
        data = {field.name: field.column(path[field.name]) for field in self._fields}
        for field in self._info_fields:
            infos = path.get("env_infos")
            data[field.name] = field.column(_entries("env_infos", infos, field.name))
        _check_observations(data)
        return data, count

    def _store(self, data: Data, count: int) -> None:
        self._backend.add(data, count)

    def _store_all(self, pieces: list[tuple[Data, int]]) -> None:
        data = pieces[0][0] if len(pieces) == 1 else Schema().merge(pieces)
        self._store(data, sum(count for _, count in pieces))


def _integers(name: str, given: Any, low: int) -> dict[str, int]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ValueError(f"{name} must be a dict from names to whole numbers, got {given!r}")
    return {str(k): options.integer(f"{name}[{k!r}]", value, low) for k, value in given.items()}


def _length(path: Mapping[str, Any], key: str) -> int:
    values: Any = path.get(key)
    if values is None:
        raise ValueError(f"the path has no {key!r}")
    try:
        if not isinstance(values, dict):
            return len(values)
        if key.endswith("observations"):
            lengths = sorted({len(member) for member in nests.leaves(values)})
            if len(lengths) != 1:
                raise ValueError(f"{key!r} must have members of one length, got {lengths}")
            return lengths[0]
    except TypeError:
        pass
    raise ValueError(f"{key!r} is a {type(values).__name__}, expected a list with an entry a step")


def _entries(name: str, infos: Any, key: str) -> list[Any]:
    try:
        return [info[key] for info in infos]
    except (LookupError, TypeError):
        message = f"{name} must have {key!r} for every step, as env_info_sizes names it"
        raise ValueError(message) from None


def _check_observations(data: Data) -> None:
    before, after = data["observations"], data["next_observations"]
    if type(before) is dict or type(after) is dict or before.shape != after.shape:
        expected, found = nests.row_shape(before), nests.row_shape(after)
        if found != expected:
            raise ValueError(
                f"'next_observations' has rows of shape {found}, "
                f"expected {expected} as 'observations'"
            )
