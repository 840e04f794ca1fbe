import shlex
import sys

import numpy as np
import pytest

import netident as ni
from netident.oracle.program import Program


def python(code):
    return shlex.join([sys.executable, "-c", code])


def test_many_rows_pass_through_with_every_digit():
    echo = python(
        "import sys\nfor line in sys.stdin: print(line.replace(' ', ','), end='', flush=True)"
    )
    rows = np.random.default_rng(0).normal(size=(3000, 20))
    with Program(echo) as program:
        assert (program(rows) == rows).all()


@pytest.mark.parametrize(
    ("code", "time_limit", "cause"),
    [
        ("import time; time.sleep(60)", 0.2, "no answer within"),
        ("pass", 60, "ended"),
        ("print('Loading model')", 60, "not a row of numbers"),
        ("print(1); print(1, 2)", 60, "differing"),
    ],
)
def test_a_misbehaving_program_is_named(code, time_limit, cause):
    with (
        pytest.raises(ni.OracleError, match=cause),
        Program(python(code), time_limit=time_limit) as program,
    ):
        program(np.zeros((2, 50_000)))


@pytest.mark.parametrize("command", ["no-such-program", "", "'open"])
def test_a_command_that_cannot_start(command):
    with pytest.raises(ni.InputError, match="Cannot start"):
        Program(command)
