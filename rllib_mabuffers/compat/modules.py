"""The options that say whose rows are stored."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core import STATE, chunks, options, refusals

_EMPTY_STEPS_TO_WARN = 500


class StoredModules(NamedTuple):
    """`modules_to_store` and `store_others_as`, checked. By default every module is stored."""

    modules_to_store: list[Hashable] | None = None
    store_others_as: Hashable | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "StoredModules":
        kept, others_as = (options.optional_ids(name, given.get(name)) for name in cls._fields)
        if kept == []:
            raise ValueError("modules_to_store must name a module, or be None to store all")
        if others_as is None:
            return cls(kept)
        if len(others_as) != 1:
            raise ValueError(f"store_others_as must be one module id, got {others_as!r}")
        return cls(kept or others_as, others_as[0])

    def home_of(self, module: Hashable) -> Hashable | None:
        """The module as whose rows those of `module` are stored, or None if they are dropped."""
        if self.modules_to_store is None or module in self.modules_to_store or module == STATE:
            return module
        return self.store_others_as

    def rehomed(self, episodes: list[chunks.EpisodeChunk]) -> list[chunks.EpisodeChunk]:
        """`episodes`, with each agent's steps in the group that they are stored in."""
        if self.store_others_as is None:
            return episodes
        return [
            chunk._replace(
                agents=[own._replace(group=self.home_of(own.group)) for own in chunk.agents]
            )
            for chunk in episodes
        ]

    def check_spaces(self, module: Hashable, own: Sequence[Any], home: Sequence[Any]) -> None:
        """Refuse `module` if its `own` spaces differ from those of the module it is stored as.

        `own` and `home` are (observation space, action space). A space of None is not compared.
        """
        for kind, given, expected in zip(("observation", "action"), own, home, strict=True):
            if given is not None and expected is not None and given != expected:
                raise ValueError(
                    f"module {module!r} has the {kind} space {given}, so its rows cannot be stored "
                    f"with store_others_as={self.store_others_as!r}, whose rows have {expected}"
                )

    def warn_if_none_came(self, env_steps: int, warn: refusals.Warner) -> None:
        """Call this while nothing has been stored. After many `env_steps`, it warns of a typo."""
        if self.modules_to_store and env_steps >= _EMPTY_STEPS_TO_WARN:
            warn(
                "modules_to_store",
                f"Nothing has been stored in {env_steps:,} env steps, because no agent has "
                f"used one of modules_to_store={self.modules_to_store!r}.",
            )
