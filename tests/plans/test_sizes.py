"""Bytes from a shape alone, against those of real tensors."""

import numpy as np
import pytest

import bittrue as bt
from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES
from bittrue.plans.sizes import matrix_bytes

SHAPES = [(256, 384), (7, 200), (130, 33), (1, 1)]


def weights(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantised_matrix(name):
    for shape in SHAPES:
        assert matrix_bytes(SCHEMES[name], None, *shape) == bt.quantize(weights(shape), name).nbytes, shape


@pytest.mark.parametrize("pattern", ["2:4", "4:8", "1:2"])
@pytest.mark.parametrize("name", [None, "fp8", "fp8_block", "int4", "mxfp4", "nvfp4"])
def test_a_sparse_matrix(name, pattern):
    for shape in SHAPES:
        real = bt.sparsify(weights(shape).astype(np.float16), name, pattern=pattern, prune=True)
        assert matrix_bytes(SCHEMES[name] if name else el.FP16, pattern, *shape) == real.nbytes, shape


def test_plain_formats_and_zero_points():
    assert [matrix_bytes(fmt, None, 3, 5) for fmt in (el.FP32, el.TF32, el.BF16, el.E4M3, el.E2M1)] == [
        60,
        60,
        30,
        15,
        9,
    ]
    int4 = SCHEMES["int4"]
    assert matrix_bytes(int4, None, 8, 256, True) - matrix_bytes(int4, None, 8, 256) == 8 * 256 // int4.block // 2
