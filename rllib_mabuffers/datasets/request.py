"""What a user asks to import: the arguments of `add_dataset`, or the option `demonstrations`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core import options
from .naming import Naming
from .reader import Reader
from .sources.opening import opened

_KEYS = ("source", "columns", "allow_pickle", "actions")


class Request(NamedTuple):
    source: Any
    naming: Naming
    allow_pickle: bool
    actions: Any
    """Either "env" or "normalized", or None to go by the source."""

    @classmethod
    def of(
        cls, source: Any, columns: Any = None, allow_pickle: Any = False, actions: Any = None
    ) -> "Request":
        if actions is not None:
            actions = options.choice("actions", actions, ("env", "normalized"))
        return cls(source, Naming(columns), options.flag("allow_pickle", allow_pickle), actions)

    @classmethod
    def of_demonstrations(cls, given: Any) -> "Request":
        """From a source, or from a dict with one. A dict of columns may have one named "source"."""
        is_dict = isinstance(given, Mapping)
        if not (is_dict and given.keys() & {"source", "columns"}) or "rewards" in given:
            return cls.of(given)
        if "source" not in given or not given.keys() <= set(_KEYS):
            raise ValueError(f"demonstrations takes the keys {list(_KEYS)}, got {list(given)}")
        return cls.of(**given)

    @contextlib.contextmanager
    def reader(self, agents: Any, directory: str | None) -> Iterator[Reader]:
        """Within the block, an error becomes one that names the source. See `Reader`."""
        with opened(self.source, self.naming, self.allow_pickle, directory) as source:
            source = source._replace(actions=self.actions or source.actions)
            yield Reader(source, self.naming, self.allow_pickle, agents, directory)
