"""The options of the batch buffers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ..compat.replay_options import priority_options, warn_of_idle_priorities, warn_of_unknown
from ..core import options, prioritization

ALL_POLICIES = "__all__"
_UNITS = ("timesteps", "sequences", "episodes", "fragments")
_UNDERLYING = ("ReplayBuffer", "PrioritizedReplayBuffer")


@dataclass(frozen=True)
class Settings(options.Storage):
    """Checked options, under their constructor names. `capacity` is one shard's."""

    capacity: int
    storage_unit: str
    replay_mode: str
    replay_sequence_override: bool
    replay_sequence_length: int
    replay_burn_in: int
    replay_zero_init_states: bool
    min_sample_size: int | None
    underlying_buffer_config: dict[str, Any]
    alpha: float
    beta: options.Schedule
    eps: float

    @cached_property
    def lockstep(self) -> bool:
        return self.replay_mode == "lockstep"

    @cached_property
    def priority_rule(self) -> prioritization.PriorityRule | None:
        uniform = self.underlying_buffer_config["type"] == "ReplayBuffer"
        return None if uniform else prioritization.PriorityRule(self.alpha, self.eps)

    @cached_property
    def single_steps(self) -> bool:
        return self.storage_unit == "timesteps" and self.replay_sequence_length == 1

    def check_same_items(self, saved: Mapping[str, Any]) -> None:
        """Refuse a saved buffer's options if its items are laid out differently from ours."""
        same = ["replay_mode"]
        if "sequences" in (saved["storage_unit"], self.storage_unit):
            same += ["storage_unit", "replay_sequence_length", "replay_burn_in"]
        for name in same:
            if saved[name] != (ours := getattr(self, name)):
                raise ValueError(f"it has {name}={saved[name]!r}, expected {ours!r}")

    def as_arguments(self) -> dict[str, Any]:
        return asdict(self)


def parse(owner: str, given: dict[str, Any], prioritized: bool) -> Settings:
    """Check all of a constructor's arguments."""
    warn_of_unknown(owner, given, [*Settings.__dataclass_fields__, "num_shards", "seed"])
    underlying = given["underlying_buffer_config"] or {}
    kind = _underlying_type(underlying, prioritized)
    warn_of_unknown("underlying_buffer_config", underlying, ["capacity", "storage_unit"])
    capacity = options.integer("capacity", given["capacity"])
    num_shards = options.integer("num_shards", given["num_shards"])
    if capacity < num_shards:
        raise ValueError(f"capacity must be at least num_shards, {num_shards}, got {capacity}")
    length = options.optional_integer(
        "replay_sequence_length", given["replay_sequence_length"], 0, options.MOST_STEPS
    )

    def flag(name: str) -> bool:
        return options.flag(name, given[name])

    settings = Settings(
        capacity=options.integer("capacity", underlying.get("capacity", capacity // num_shards)),
        storage_unit=options.choice("storage_unit", given["storage_unit"], _UNITS),
        replay_mode=options.choice(
            "replay_mode", given["replay_mode"], ("independent", "lockstep")
        ),
        replay_sequence_length=length or 1,
        replay_burn_in=options.integer("replay_burn_in", given["replay_burn_in"], 0),
        min_sample_size=options.optional_integer(
            "min_sample_size", given["min_sample_size"], 0, options.MOST_ITEMS
        ),
        underlying_buffer_config={"type": kind},
        **options.storage(given),
        replay_sequence_override=flag("replay_sequence_override"),
        replay_zero_init_states=flag("replay_zero_init_states"),
        # RLlib's PrioritizedReplayBuffer, when it is named, has another default alpha.
        **priority_options(1.0 if underlying and not prioritized else 0.6, given, underlying),
    )
    _check_together(settings)
    warn_of_idle_priorities(owner, settings.priority_rule is not None, given | dict(underlying))
    return settings


def _underlying_type(config: Any, prioritized: bool) -> str:
    """The name of the underlying buffer's class. Only RLlib's two plain buffers are supported."""
    if not isinstance(config, Mapping):
        raise ValueError(f"underlying_buffer_config must be a dict, got {config!r}")
    kind = config.get("type", _UNDERLYING[prioritized])
    path = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    module, _, name = path.rpartition(".")
    if name not in _UNDERLYING or not (module == "" or module.startswith("ray.rllib.")):
        raise ValueError(
            "underlying_buffer_config must name RLlib's ReplayBuffer or "
            f"PrioritizedReplayBuffer as its type, got {path}"
        )
    return name


def _check_together(settings: Settings) -> None:
    unit, length = settings.storage_unit, settings.replay_sequence_length
    if settings.lockstep and unit in ("sequences", "episodes"):
        raise ValueError(
            f"replay_mode 'lockstep' needs storage_unit 'timesteps' or 'fragments', got {unit!r}"
        )
    if unit == "sequences" and settings.replay_burn_in >= length:
        raise ValueError(
            f"replay_burn_in must be less than replay_sequence_length, {length}, "
            f"got {settings.replay_burn_in}"
        )
