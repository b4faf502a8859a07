"""A frame as the 32-bit words in which it differs from a key frame.

A *delta* of n changes has their n new values, and then n bytes. Each byte is the distance from the
previous change, or from the start. A longer distance is bridged by changes that change nothing.
"""

import numpy as np

from ..common.kernel import array_at, copy_words, kernel
from ..common.nests import Array

_FARTHEST = 255


@kernel
def words_for(changes: int) -> int:
    """The 64-bit words that a delta takes."""
    return (5 * changes + 7) // 8


@kernel
def find_changes(key: Array, frame: Array, most: int, places: Array) -> int:
    """Put the changes' places into `places` and count them. Past `most` it gives up."""
    count = last = 0
    for word in range(len(frame)):
        differs = key[word] ^ frame[word]
        if differs:
            for half in range(2):
                if (differs >> np.uint64(32 * half)) & np.uint64(0xFFFFFFFF):
                    while 2 * word + half - last > _FARTHEST:
                        last += _FARTHEST
                        places[count] = last
                        count += 1
                    places[count] = last = 2 * word + half
                    count += 1
            if count > most:
                break
    return count


@kernel
def write(frame: Array, places: Array, address: int, size: int) -> None:
    """Write the delta with changes at `places` into the `size` words at `address`."""
    record, halves, count = array_at(address, size, frame), frame.view(np.uint32), len(places)
    record[:] = 0
    values, gaps = record.view(np.uint32), record.view(np.uint8)[4 * count :]
    for i in range(count):
        values[i], gaps[i] = halves[places[i]], places[i] - (places[i - 1] if i else 0)


@kernel
def decode(key: int, address: int, changes: int, frame: Array) -> None:
    """Fill `frame` from the key frame and the delta at these addresses."""
    copy_words(key, frame.ctypes.data, len(frame))
    record, halves = array_at(address, words_for(changes), frame), frame.view(np.uint32)
    values, gaps = record.view(np.uint32), record.view(np.uint8)[4 * changes :]
    place = np.uint64(0)
    for i in range(changes):
        place += np.uint64(gaps[i])
        halves[place] = values[i]


@kernel
def stays_within(address: int, changes: int, words: int) -> bool:
    """Whether a delta from a file writes only within a frame of so many `words`."""
    gaps = array_at(address + 4 * changes, changes, np.empty(0, np.uint8))
    reach = np.int64(0)
    for gap in gaps:
        reach += np.int64(gap)
    return bool(reach < 2 * words)
