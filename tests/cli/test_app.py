import subprocess
import sys

import pytest

import netident as ni
from netident.cli.app import COMMANDS
from netident.files import atomic_path


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    run = cli(command, "--help")
    assert run.code == 0
    assert f"netident {command}" in run.out


def test_an_unknown_command_exits_with_2(cli):
    assert cli("frobnicate").code == 2


@pytest.mark.parametrize(("failure", "code"), [(RuntimeError, 2), (KeyboardInterrupt, 130)])
def test_a_crash_never_reads_as_different(cli, monkeypatch, failure, code):
    def crash():
        raise failure

    monkeypatch.setattr("netident.cli.demo.digits_network", crash)
    assert cli("demo").code == code


def test_the_overview_imports_no_numerical_library():
    code = "from netident.cli.app import main; import sys; main([]); exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_public_name_resolves():
    assert {"recover", "compare", "reduce", "Network"} <= set(ni.__all__)
    assert all(getattr(ni, name) is not None for name in ni.__all__)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def fail_halfway():
        with atomic_path(tmp_path / "file") as scratch:
            scratch.write_text("half")
            raise RuntimeError

    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError):
        fail_halfway()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
