import numpy as np
import pytest

from netident.formats.tracing import Tracer, operations


@pytest.mark.parametrize("seed", range(30))
def test_average_pooling_is_that_of_torch(seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    shape, taps, strides = (2, *rng.integers(4, 8, 2)), *rng.integers(1, 5, (2, 2)).tolist()
    pads, (ceil, count) = [int(rng.integers(n // 2 + 1)) for n in taps], rng.random(2) < 0.5
    tracer = Tracer([(2, *shape)], [[0]])
    pooled = operations.average_pool(
        tracer.inputs[0],
        taps,
        strides=strides,
        padding=[(n, n) for n in pads],
        count_padding=count,
        ceil=ceil,
    )
    x = rng.normal(size=(3, *shape))
    expected = torch.nn.AvgPool2d(taps, strides, pads, bool(ceil), bool(count))(torch.tensor(x))
    found = tracer.finish([pooled])(x.reshape(3, -1))
    np.testing.assert_allclose(found, expected.reshape(3, -1), atol=1e-14)
