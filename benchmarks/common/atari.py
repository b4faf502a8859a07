"""Real Atari frames: random play, every fourth frame, grey, 84 by 84."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import trange

SIDE = 84
RECORD = np.dtype([("first", bool), ("frame", np.uint8, (SIDE, SIDE))])


def record(name: str, path: Path, count: int) -> None:
    """Play `count` steps of a game into a file, unless it has them already."""
    if path.exists() and path.stat().st_size >= count * RECORD.itemsize:
        return
    from ale_py import ALEInterface, LoggerMode, roms

    ALEInterface.setLoggerMode(LoggerMode.Error)
    game, rng = ALEInterface(), np.random.default_rng(0)
    game.setInt("random_seed", 0)
    game.setInt("frame_skip", 4)
    game.loadROM(roms.get_rom_path(name))
    actions, first = game.getMinimalActionSet(), True
    with path.open("wb") as file:
        for _ in trange(count, desc=f"playing {name}", disable=None):
            frame = Image.fromarray(game.getScreenGrayscale()).resize((SIDE, SIDE), Image.BOX)
            file.write(bytes([first]) + frame.tobytes())
            if first := game.game_over():
                game.reset_game()
            else:
                game.act(actions[rng.integers(len(actions))])


def episodes(path: Path) -> Iterator[np.ndarray]:
    """Each recorded episode's frames."""
    with path.open("rb") as file:
        rest = np.empty(0, RECORD)
        while len(block := np.fromfile(file, RECORD, 512)):
            rest = np.concatenate([rest, block])
            *whole, rest = np.split(rest, np.flatnonzero(rest["first"][1:]) + 1)
            yield from (episode["frame"] for episode in whole)
