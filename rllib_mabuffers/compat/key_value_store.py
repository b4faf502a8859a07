"""The key-value store of a Ray cluster, which outlives its actors. Ray has no public way to it."""

from ray.experimental import internal_kv


def get(key: bytes) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key)
    return value


def put(key: bytes, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value)


def delete(key: bytes) -> None:
    internal_kv._internal_kv_del(key)
