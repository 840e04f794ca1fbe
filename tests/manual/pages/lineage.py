import pytest


def prepare(request):
    pytest.importorskip("transformers")
