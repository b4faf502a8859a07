"""A dump as JSON. A value that JSON cannot express becomes an object with one ``$`` key."""

import base64
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..common import object_codec
from ..common.dumps import Stream
from ..common.refusals import PickleRefused


def to_json(node: Any, name_array: Callable[[Stream, str], str], allow_pickle: bool) -> Any:
    """`node` with each stream replaced by the name that `name_array` gives it."""

    def convert(node: Any, place: _Place) -> Any:
        if node is None or type(node) in (bool, int, str):
            return node
        if type(node) is float and math.isfinite(node):
            return node
        if isinstance(node, Stream):
            name = name_array(node, str(place.column or place.field))
            return {"$array": [name, node.dtype.str, list(node.shape)]}
        if type(node) is range:
            return {"$range": [node.start, node.stop]}
        if type(node) is list:
            return [convert(child, place) for child in node]
        if type(node) is dict:
            place = place.entering(node, allow_pickle)
            values = [convert(child, place.under(key)) for key, child in node.items()]
            if all(type(key) is str and not key.startswith("$") for key in node):
                return dict(zip(node, values, strict=True))
            return {"$dict": [[convert(k, place), v] for k, v in zip(node, values, strict=True)]}
        encoded = object_codec.encode(node)
        if object_codec.is_pickled(encoded) and not allow_pickle:
            raise PickleRefused(f"the entry {place.field!r}")
        return {"$cell": base64.b64encode(encoded).decode()}

    return convert(node, _Place())


def from_json(
    node: Any,
    open_array: Callable[[str, np.dtype[Any], tuple[int, ...]], Stream],
    pickles: bool | None,
) -> Any:
    """The dump that `to_json` was given.

    `pickles` is True to load pickled values, False to refuse them, and None to put a placeholder in
    their place.
    """

    def convert(node: Any, place: _Place) -> Any:
        if isinstance(node, list):
            return [convert(child, place) for child in node]
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            name, dtype, shape = node["$array"]
            return open_array(name, np.dtype(str(dtype)), tuple(shape))
        if "$range" in node:
            return range(*node["$range"])
        if "$cell" in node:
            encoded = base64.b64decode(node["$cell"], validate=True)
            if object_codec.is_pickled(encoded) and not pickles:
                if pickles is None:
                    return "<a pickled object>"
                raise PickleRefused(f"the entry {place.field!r}")
            return object_codec.decode(encoded)
        if "$dict" in node:
            node = {convert(key, place): child for key, child in node["$dict"]}
        place = place.entering(node, pickles is None or pickles)
        return {key: convert(child, place.under(key)) for key, child in node.items()}

    return convert(node, _Place())


class _Place(NamedTuple):
    """Where in a dump we are, for messages and member names."""

    key: Any = None
    column: Any = None
    field: Any = None
    among_columns: bool = False
    """Whether the keys here are user-chosen column names, and so have no special meaning."""

    def under(self, field: Any) -> "_Place":
        if self.among_columns:
            return _Place(self.key, field)
        return _Place(self.key, self.column, field, field == "columns")

    def entering(self, node: dict[Any, Any], allow_pickle: bool) -> "_Place":
        if self.among_columns:
            return self
        if node.get("kind") == "objects" and node.get("pickled") and not allow_pickle:
            raise PickleRefused(f"column {self.column!r} of {self.key!r}")
        return self._replace(key=node.get("key", self.key))


def to_text(value: Any, allow_pickle: bool) -> str:
    """Any value without streams, as JSON."""
    return json.dumps(to_json(value, _no_array, allow_pickle), ensure_ascii=False)


def from_text(text: str | bytes, allow_pickle: bool) -> Any:
    return from_json(json.loads(text), _no_array, allow_pickle)


def _no_array(*_: Any) -> NoReturn:
    raise ValueError("an array is malformed")
