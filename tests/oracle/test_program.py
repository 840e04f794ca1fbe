import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import netident as ni
from netident.oracle.program import LocalProgram
from tests.cluster.local import eventually, is_running

ROWS = np.arange(6.0).reshape(3, 2)


def python(code):
    return shlex.join([sys.executable, "-c", code])


def test_many_rows_pass_through_with_every_digit():
    echo = python(
        "import sys\nfor line in sys.stdin: print(line.replace(' ', ','), end='', flush=True)"
    )
    rows = np.random.default_rng(0).normal(size=(3000, 20))
    with LocalProgram(echo) as program:
        assert (program(rows) == rows).all()


@pytest.mark.parametrize(
    ("code", "time_limit", "cause"),
    [
        ("import time; time.sleep(60)", 0.2, "no answer within"),
        ("while True: print(flush=True)", 0.2, "no answer within"),
        ("raise SystemExit(4)", 60, "ended, with exit code 4"),
        ("print('1.25', end='')", 60, "ended"),
        ("while True: print(end='1' * 9999)", 60, "line of"),
        ("print('Loading model')", 60, "not a row of numbers"),
        ("print(1); print(1, 2)", 60, "differing"),
    ],
)
def test_a_misbehaving_program_is_named(code, time_limit, cause):
    with (
        pytest.raises(ni.OracleError, match=cause),
        LocalProgram(python(code), time_limit=time_limit) as program,
    ):
        program(np.zeros((2, 50_000)))


@pytest.mark.parametrize("command", ["no-such-program", "", "'open"])
def test_a_command_that_cannot_start(command):
    with pytest.raises(ni.InputError, match="Cannot start"), LocalProgram(command) as program:
        program(ROWS)


def test_blank_lines_crlf_and_a_farewell_are_harmless():
    code = """
import sys
for line in sys.stdin:
    sys.stdout.buffer.write(b"\\r\\n" + line.strip().encode() + b"\\r\\n \\n")
    sys.stdout.flush()
print("Done.")
"""
    with LocalProgram(python(code)) as program:
        assert (program(ROWS) == ROWS).all()
        assert (program(ROWS + 1) == ROWS + 1).all()


def test_a_row_too_many_is_noticed():
    code = "import sys\nprint(7)\nfor line in sys.stdin: print(line.split()[0], flush=True)"

    def ask_twice():
        with LocalProgram(python(code)) as program:
            program(ROWS)
            program(ROWS)

    with pytest.raises(ni.OracleError, match="more rows"):
        ask_twice()


def test_a_program_that_failed_is_not_asked_again():
    code = """
import sys
for line in sys.stdin:
    print("oops" if line.startswith("0") else line.strip(), flush=True)
"""
    with LocalProgram(python(code)) as program:
        with pytest.raises(ni.OracleError, match="oops"):
            program(ROWS)
        assert (program(ROWS + 10) == ROWS + 10).all()


def test_an_interrupt_while_starting_leaves_no_program(monkeypatch):
    def interrupt(_):
        started.extend(set(psutil.Process().children()) - before)
        raise KeyboardInterrupt

    before, started = set(psutil.Process().children()), []
    monkeypatch.setattr(threading.Thread, "start", interrupt)
    with (
        pytest.raises(KeyboardInterrupt),
        LocalProgram(python("import time; time.sleep(60)")) as program,
    ):
        program(ROWS)
    assert [is_running(child.pid) for child in started] == [False]


def test_threads_get_a_copy_each(tmp_path):
    code = """
import os, sys, time
open(str(os.getpid()), "w").close()
while len(os.listdir()) < 3:
    time.sleep(0.01)
for line in sys.stdin:
    print(os.getpid(), flush=True)
"""
    with LocalProgram(python(code), folder=tmp_path) as program, ThreadPoolExecutor(3) as threads:
        assert len(np.unique(list(threads.map(program, [ROWS] * 3)))) == 3


@pytest.mark.parametrize("ending", ["sys.exit()", "time.sleep(600)"])
def test_a_stubborn_program_and_its_children_are_ended(ending):
    code = f"""
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
for line in sys.stdin:
    print(os.getpid(), child.pid, flush=True)
{ending}
"""
    with LocalProgram(python(code)) as program:
        pids = program(ROWS)[0]
    eventually(lambda: not any(map(is_running, pids)))
