"""Ctrl-C can arrive between any two lines, those of `concurrent.futures` included."""

import signal
import sys
import threading
import time
from concurrent.futures import Executor, Future
from contextlib import closing
from itertools import count

from netident.parallel import Job

ITEMS = range(3)


class OneThreadEach(Executor):
    """Its threads are daemons, so that one that is stuck fails the test and hangs nothing."""

    def __init__(self):
        self.threads, self.answered = [], []

    def submit(self, function, item):
        future = Future()

        def work():
            if future.set_running_or_notify_cancel():
                time.sleep(0.001 * (item + 1))
                self.answered.append(item)
                future.set_result(function(item))

        self.threads.append(threading.Thread(target=work, daemon=True))
        self.threads[-1].start()
        return future


def interrupt_at(line):
    """A trace function that sends SIGINT once this many lines have run."""
    lines = count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    return trace, lines


def test_an_interrupt_at_any_line_blocks_no_worker_and_loses_no_answer(usual_handler):
    for line in count():
        executor, kept = OneThreadEach(), []
        trace, lines = interrupt_at(line)
        with closing(Job(abs, executor).map(ITEMS, lambda k, _, to=kept: to.append(k))) as results:
            previous, interrupted = sys.gettrace(), False
            try:
                sys.settrace(trace)
                list(results)
            except KeyboardInterrupt:
                interrupted = True
            finally:
                sys.settrace(previous)
        for thread in executor.threads:
            thread.join(20)
            assert not thread.is_alive()
        assert sorted(kept) == sorted(executor.answered)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert interrupted == (next(lines) > line)
        if not interrupted:
            break
    assert line > 100
