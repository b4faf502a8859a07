"""MuZero replay: sampling beside the plain reference, and the server's throughput."""

import functools
import itertools

import grpc
import numpy as np

from rllib_mabuffers import Game, GameReplay, RemoteGameReplay
from rllib_mabuffers.games.grpc import protocol, wire
from tests.games import reference
from tests.games.helpers import make_game, server_process

from .common.measure import in_turn
from .common.report import Ratio, begin, print_table

GAMES, MOVES, ACTIONS, OBSERVATION = 1000, 200, 4, 16
BATCH = 1024
RULE = {"unroll_steps": 5, "td_steps": 10, "discount": 0.997}
STREAMED = 20


def as_lists(game: Game) -> Game:
    """Python numbers, on which the reference runs faster than on NumPy's."""
    series = (game.actions, game.rewards, game.root_values, game.policies, game.to_plays)
    lists = (values.tolist() for values in series)
    return Game(list(game.observations), *lists, truncated=game.truncated)


def in_process(games: list[Game], rounds: int) -> None:
    replay = GameReplay(GAMES, **RULE, alpha=0.6, seed=0)
    rng = np.random.default_rng(0)
    for game in games:
        replay.save_game(game, rng.random(MOVES))
    positions = [(game, index) for game in map(as_lists, games) for index in range(MOVES)]
    calls = {
        "plain reference, uniform": lambda: reference.sample(positions, BATCH, *RULE.values()),
        "GameReplay, prioritized": lambda: replay.sample(BATCH),
    }
    times = in_turn(calls, rounds)
    plain = times["plain reference, uniform"]
    rows = [(name, time, Ratio(plain / time)) for name, time in times.items()]
    print_table([f"sample({BATCH}), K = 5", "µs", "times as fast"], rows)


def served(games: list[Game], rounds: int) -> None:
    options = RULE | {"window_size": GAMES, "alpha": 0.6}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    histories = [wire.encode_game(game, None) for game in games]
    with server_process(*arguments) as (_, address), RemoteGameReplay(address) as client:
        rpc, next_game = (
            protocol.stub(grpc.insecure_channel(address)),
            itertools.cycle(games).__next__,
        )
        rpc.SaveMultipleHistory(iter(histories))
        calls = {
            "save_game": lambda: client.save_game(next_game()),
            "stream": lambda: rpc.SaveMultipleHistory(iter(histories[:STREAMED])),
            "sample": functools.partial(client.sample, BATCH),
        }
        times = in_turn(calls, rounds, 0.3)
        # Alone and in one long round, or batches drawn ahead during other turns would count.
        batches = rpc.SampleBatch(protocol.messages.MiniBatchRequest(batch_size=BATCH))
        times |= in_turn({"batches": lambda: wire.decode_batch(next(batches))}, 1, 0.5 * rounds)
        batches.cancel()
    rows = [
        ("games, `save_game`", 1e6 / times["save_game"]),
        ("games, `SaveMultipleHistory` of ready messages", STREAMED * 1e6 / times["stream"]),
        (f"batches of {BATCH}, `sample`", 1e6 / times["sample"]),
        (f"batches of {BATCH}, `SampleBatch`, decoded", 1e6 / times["batches"]),
    ]
    print_table(["server, one client on loopback", "a second"], rows)


def main() -> None:
    rounds = begin(__doc__, rounds={"type": int, "default": 9}).rounds
    print(f"{GAMES} games of {MOVES} moves, {ACTIONS} actions, {OBSERVATION} floats, {RULE}\n")
    games = [make_game(MOVES, seed, ACTIONS, (OBSERVATION,)) for seed in range(GAMES)]
    in_process(games, rounds)
    served(games, rounds)


if __name__ == "__main__":
    main()
