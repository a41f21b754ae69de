"""On PYTHONPATH, this makes a reader hang or crash in native code when it opens a slide with a telling name."""

import ctypes
import os
import signal
import sys
import traceback
from pathlib import Path


def spring(event, arguments):
    if event == "open" and str(arguments[0]).endswith("stuck.dcm"):
        ctypes.PyDLL(None).sleep(600)
    if event != "open" or not str(arguments[0]).endswith(".tif"):
        return
    path = Path(str(arguments[0]))
    if path.name.startswith("crash"):
        ctypes.string_at(0)
    cutting = any(frame.f_code.co_name == "_read_tiles" for frame, _ in traceback.walk_stack(sys._getframe()))
    marker = path.with_suffix(".pid")
    if "hang" in path.name and cutting and not marker.exists():  # once, so that a retry succeeds
        signal.signal(signal.SIGUSR1, lambda *_: None)  # wakes it
        marker.with_suffix(".part").write_text(str(os.getpid()))
        marker.with_suffix(".part").rename(marker)
        ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock


sys.addaudithook(spring)
