"""Gymnasium's common spaces as plain values. RLlib's own encoding can hold pickles.

Gymnasium is imported on first use, so that buffers without spaces do not load it.
"""

from typing import Any

from ..common import object_codec

_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiBinary": ("n",),
    "MultiDiscrete": ("nvec", "dtype", "start"),
}


def encode(space: Any) -> bytes:
    """`space` as bytes. An unsupported space is encoded as None: sampling works without it."""
    return object_codec.encode(_describe(space))


def decode(encoded: bytes) -> Any:
    """The space that `encode` was given, or None."""
    if object_codec.is_pickled(encoded):
        raise ValueError("a space is malformed")
    return _build(object_codec.decode(encoded))


def _describe(space: Any) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        pairs = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        members = {key: _describe(member) for key, member in pairs}
        plain = None not in members.values() and not object_codec.is_pickled(
            object_codec.encode(members)
        )
        return ["Dict" if is_dict else "Tuple", members] if plain else None
    for kind, names in _ARGUMENTS.items():
        if isinstance(space, getattr(spaces, kind)):
            return [
                kind,
                {n: space.dtype.str if n == "dtype" else getattr(space, n) for n in names},
            ]
    return None


def _build(described: Any) -> Any:
    from gymnasium import spaces

    if described is None:
        return None
    kind, arguments = described
    if kind in _ARGUMENTS:
        return getattr(spaces, kind)(**arguments)
    members = [(key, _build(member)) for key, member in arguments.items()]
    return spaces.Dict(members) if kind == "Dict" else spaces.Tuple(m for _, m in members)
