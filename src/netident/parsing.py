"""A guard for calls that parse Python syntax, as NumPy does for the header of every array."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_inside = 0
_was_enabled = False


@contextmanager
def parsing_syntax() -> Iterator[None]:
    """Pause the garbage collector, on Python 3.11.

    Some of its releases count a syntax tree's depth in state that all threads share. A collection
    in mid-parse can hand over to another thread that parses, and a sound file then fails with
    `SystemError`. Later versions never collect there.
    """
    global _inside, _was_enabled
    if sys.version_info[:2] != (3, 11):
        yield
        return
    with _lock:
        if not _inside:
            _was_enabled = gc.isenabled()
            gc.disable()
        _inside += 1
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside and _was_enabled:
                gc.enable()
