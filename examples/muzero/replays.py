"""The two homes for the games. Both give an object with `GameReplay`'s methods."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ray

import rllib_mabuffers


class ActorReplay:
    """Calls a `GameReplay` actor, and waits for each answer."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: ray.get(getattr(self._actor, name).remote(*args, **kwargs))


@contextlib.contextmanager
def on_ray(options: dict[str, Any]) -> Iterator[Any]:
    """`GameReplay` as a Ray actor."""
    actor = ray.remote(num_cpus=0)(rllib_mabuffers.GameReplay).remote(**options)
    try:
        yield ActorReplay(actor)
    finally:
        ray.kill(actor)


@contextlib.contextmanager
def on_server(options: dict[str, Any]) -> Iterator[Any]:
    """A client of a gRPC server in a process of its own, on a free loopback port."""
    command = [sys.executable, "-m", "rllib_mabuffers", "serve", "--port=0"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (greeting := server.stdout.readline()):
                raise RuntimeError("the replay server did not start")
            with rllib_mabuffers.RemoteGameReplay(greeting.split()[-1]) as replay:
                yield replay
        finally:
            server.terminate()


HOMES = {"ray": on_ray, "grpc": on_server}
