import pytest


def prepare(request):
    pytest.importorskip("transformers")
    from netident.rewriting.editable import open_editable
    from tests.support.whole.symmetries import random_edits
    from tests.support.whole.zoo import ZOO

    ZOO["llama"].build().save_pretrained("original")
    original = open_editable("original")
    original.rewritten(random_edits(original.coupling, rescale=False)).save("shuffled")
