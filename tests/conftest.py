import json
import os
from dataclasses import dataclass
from pathlib import Path

# Test workers run side by side, where BLAS threads only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from netident.cli.app import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference models and cases, which lies beside the checkout if anywhere."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "models").is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def checkpoint():
    """Maps a Hugging Face model name to the path of its safetensors file."""
    hub = pytest.importorskip("huggingface_hub")

    def download(name):
        try:
            return Path(hub.hf_hub_download(name, "model.safetensors"))
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")

    return download


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in process."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        done = Run(code, *capsys.readouterr())
        assert "array([" not in done.out, "a record was printed in place of its report"
        return done

    return run
