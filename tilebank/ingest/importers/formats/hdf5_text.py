"""Opening an HDF5 file whose text may be damaged.

HDF5 can crash, or loop for ever, on damaged text of variable length. So a child process reads such text first. The
child imports this module, which therefore stays light.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import h5py

from tilebank.errors import InputError
from tilebank.parallel.pool import Process, WorkerLost

SILENT_SECONDS = 30
MAX_TEXTS = 20_000_000  # in one array


def text_reader() -> Process:
    """The child process that reads text. It starts at the first file that needs it; stop it after the last."""
    return Process({}, SILENT_SECONDS)


@contextmanager
def opened(path: Path, child: Process) -> Iterator[h5py.File]:
    """The file, once the text in its attributes and its top arrays has proved harmless."""
    with h5py.File(path, "r", locking=False) as file:
        if any(_texts(file)):
            try:
                list(child.messages(partial(_read_texts, path.absolute())))
            except WorkerLost as error:
                raise InputError(f"{path.name} is damaged: the HDF5 library {error}. Copy it again.") from error
        yield file


def _texts(file: h5py.File) -> Iterator[Callable[[], object]]:
    """A call that reads each attribute or array of variable length."""
    own = [file[name] for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
    for node in file, *own:
        yield from (partial(node.attrs.get, name) for name in node.attrs if node.attrs.get_id(name).dtype.hasobject)
        if isinstance(node, h5py.Dataset) and node.dtype.hasobject and (node.size or 0) <= MAX_TEXTS:
            yield partial(node.__getitem__, ())


def _read_texts(path: Path) -> None:
    with h5py.File(path, "r", locking=False) as file:
        for read in _texts(file):
            with suppress(Exception):  # the parent meets the same error, if it needs that text
                read()
