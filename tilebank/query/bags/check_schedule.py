"""In which pass the files of a sampled bag are checked. Checking all at once would take as long as several passes."""

import os
import sys
import time
from multiprocessing.context import get_spawning_popen
from typing import Any

from tilebank.query.bags.gather import SlideTiles
from tilebank.store.io.marks import key_of, marks

PASSES = 20  # over which every file is checked
CLOCK_LAG = 20_000_000  # ns by which a file's times may be behind the clock
_DONE = 255


class CheckSchedule:
    """Spreads the checks of the bags' files over `PASSES` passes.

    Each bag has a turn among the passes. It comes with the epoch of that number, or after so many reads.

    Epochs serve ranks, each of which sees a bag only now and then. Reads serve those who set no epoch. They are counted
    in `marks` and by the bag's files, so new workers and new bags of the same slides go on counting.
    """

    def __init__(self, pieces: list[list[SlideTiles]]) -> None:
        self._pieces = pieces
        self._done = set[int]()
        self._ranks = 1
        self._began = time.time_ns() - CLOCK_LAG

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle. A spawned worker has neither its parent's marks nor its group of ranks."""
        spawned = {"_marks": marks, "_ranks": max(self._ranks, _world_size())} if get_spawning_popen() else {}
        return vars(self) | {"_marks": None, "_done": set()} | spawned

    def visit(self, index: int, epoch: int) -> int:
        """Count a read of a bag. Returns the `unchecked_before` to read it with, which is 0 from its turn on."""
        if index in self._done:
            return 0
        pieces = self._pieces[index]
        files = [array.ref for slide in pieces for array in slide.vectors]
        key = key_of([(file.uri, file.checksum) for file in files])
        if (reads := marks[key]) == _DONE:
            self._done.add(index)
            return 0
        passes = reads if epoch else reads * max(self._ranks, _world_size())
        turn = int(files[0].checksum[-4:], 16) % PASSES  # the same on every node, wherever it has the store
        if passes < turn and epoch % PASSES != turn:
            marks[key] = reads + 1
            return self._began
        marks[key] = _DONE
        if len(pieces) > 1:  # the read itself would pass over a slide that has no tile in this sample
            for file in files:
                file.check()
        return 0


def _world_size() -> int:
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return int(group.get_world_size())
    size = os.environ.get("WORLD_SIZE", "")
    return max(int(size), 1) if size.isdecimal() else 1
