"""Narrow weights multiply as their dequantised values do, and are never expanded whole."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats.schemes import SCHEMES
from bittrue.gemm import ideal, slabs
from bittrue.kernels.cpu import decode
from bittrue.kernels.llvm import jit
from bittrue.kernels.llvm.target import Target
from bittrue.quant.variants import Affine, stacked
from bittrue.testing import assert_same_bits

RNG = np.random.default_rng(0)
W = (RNG.standard_normal((203, 165)) * 10 ** RNG.uniform(-2, 2, (203, 165))).astype(np.float32)  # [n, k]
STREAMED = ["mxfp4", "nvfp4", "int4", "nf4", "lns4", "kmeans4", "vsquant", "fp8", "fp8_block", "mxfp8_e5m2", "int8"]


def values(w):
    return w.to_dense() if isinstance(w, bt.Sparse) else w.T.dequantize().T if isinstance(w, bt.Quantized) else w


def check_product(w, rows):
    """A row with one power of two picks out weights exactly, whatever the order of the sum."""
    wide = values(w).astype(np.float32)
    k = wide.shape[0]
    for first in range(0, k, rows * 3):
        x = np.eye(k, dtype=np.float32)[first : first + rows] * 4
        assert_same_bits(bt.matmul(x, w, gpu="ideal") + 0, wide[first : first + rows] * 4 + 0)
    x = np.random.default_rng(rows).standard_normal((rows, k), np.float32)
    error = abs(bt.matmul(x, w, gpu="ideal") - x.astype(np.float64) @ wide)
    assert (error <= abs(x) @ abs(wide) * 2.0**-20).all()


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SIZE", 1)
    monkeypatch.setattr(slabs, "LEAST_ROWS", 40)


@pytest.mark.parametrize("stored", [*STREAMED, ml_dtypes.bfloat16, np.float16])
def test_few_rows_read_the_packed_weights(stored, target, monkeypatch):
    monkeypatch.setattr(ideal, "_matmul", None)
    monkeypatch.setattr(decode, "_TASK", 1)
    w = (bt.quantize(W, stored) if isinstance(stored, str) else W.astype(stored)).T
    for rows in (1, 7):
        check_product(w, rows)


def test_every_code_and_a_bad_block(target):
    codes = np.arange(3 * 96).reshape(3, 96) % 16
    w = bt.Quantized.from_codes("mxfp4", codes, np.array([[0, 127, 250], [1, 255, 127], [127, 126, 125]]))
    d = bt.matmul(np.eye(96, dtype=np.float32)[:32], w.T, gpu="ideal")
    assert np.isnan(d[:, 1]).all()
    assert_same_bits(d[:, ::2] + 0, w.dequantize()[::2, :32].T + 0)


@pytest.mark.parametrize("block", [8, 12, 48, 256])
def test_blocks_of_any_size(block, target):
    check_product(bt.quantize(np.tile(W, 2), bt.Scheme("e2m1", block, rows=3, scale="bf16")).T, 2)


def test_vectors_batches_and_weights_on_the_left():
    w, x = bt.quantize(W, "nvfp4"), RNG.standard_normal((2, 3, 165), np.float32)
    d = bt.matmul(x, w.T, gpu="ideal")
    assert_same_bits(bt.matmul(x[1, 2], w.T, gpu="ideal"), bt.matmul(x[1, 2:], w.T, gpu="ideal")[0])
    assert_same_bits(bt.matmul(w, x.swapaxes(1, 2), gpu="ideal"), d.swapaxes(1, 2))
    assert_same_bits(bt.matmul(torch.from_numpy(x), w.T, 1.5, gpu="ideal"), d + np.float32(1.5))
    assert bt.matmul(x[:0], w.T, gpu="ideal").shape == (0, 3, 203)


def weights_of_every_kind():
    plain = bt.quantize(W, bt.Scheme("uint4", 32, rows=2))
    zero_points, groups = RNG.integers(0, 16, plain.stored_scales.shape), RNG.integers(0, 6, 165)
    nested = replace(SCHEMES["vsquant"], rows=3, scale=bt.Scheme("uint4", 4, rows=2))
    return {
        **{name: bt.quantize(W, name).T for name in ("nvfp4", "mxfp6", "fp8", "fp8_block", "kmeans4")},
        "nested": bt.quantize(W, nested).T,
        "affine": Affine(**vars(plain), zero_points=zero_points, groups=groups).T,
        "stacked": stacked([bt.quantize(W[:64], "nvfp4"), bt.quantize(W[64:], "nvfp4")]).T,
        "sparse": bt.sparsify(W, "int4", pattern="2:4", prune=True).T,
        "across k": bt.quantize(W.T, "mxfp4"),
        "bf16": W.T.astype(ml_dtypes.bfloat16),
    }


@pytest.mark.parametrize("kind", weights_of_every_kind())
def test_many_rows_meet_a_slab_at_a_time(kind, small_slabs):
    check_product(weights_of_every_kind()[kind], 70)


@pytest.mark.filterwarnings("ignore:The arithmetic of h100 is assumed")
@pytest.mark.parametrize("kind", weights_of_every_kind())
def test_a_gpu_expands_weights_a_slab_at_a_time_to_the_same_bits(kind, request):
    w = weights_of_every_kind()[kind]
    x, c = RNG.standard_normal((2, 5, 165)), RNG.standard_normal(203)
    whole = bt.matmul(x, w, c, gpu="h100", inputs="bf16")
    request.getfixturevalue("small_slabs")
    assert_same_bits(bt.matmul(x, w, c, gpu="h100", inputs="bf16"), whole)


def test_autocast_leaves_the_product_in_float32(small_slabs):
    x = RNG.standard_normal((2, 70, 165), np.float32)
    for w in (W.T, bt.quantize(W, "nvfp4").T, np.stack([W.T, W.T])):
        plain = bt.matmul(x, w, gpu="ideal")
        with torch.autocast("cpu"):
            assert_same_bits(bt.matmul(x, w, gpu="ideal"), plain)


def test_slabs_of_both_operands_in_batches(small_slabs):
    a = bt.quantize(RNG.integers(-6, 7, (2, 1, 150, 64)), "mxfp4")
    b = bt.quantize(RNG.integers(-6, 7, (3, 64, 130)), "mxfp4", axis=-2)
    assert_same_bits(bt.matmul(a, b, gpu="ideal") + 0, a.dequantize() @ b.dequantize() + 0)


@pytest.mark.parametrize(("gpu", "rows"), [("ideal", 1), ("ideal", 64), ("h100", 2)])
def test_no_wide_copy_of_the_weights_is_made(gpu, rows):
    w = bt.Quantized.from_codes("mxfp4", np.full((8192, 2048), 2, np.uint8), np.full((8192, 64), 127, np.uint8))
    x = np.ones((rows, 2048), ml_dtypes.bfloat16)
    bt.matmul(x, w.T, gpu=gpu)  # builds the kernels
    tracemalloc.start()
    d = bt.matmul(x, w.T, gpu=gpu)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (d == 2048).all()
    assert peak < 8192 * 2048  # a byte for each weight


@pytest.mark.parametrize(("gpu", "recipe"), [("ideal", "nvfp4"), ("ideal", "bf16"), ("h100", "w4a16")])
def test_a_layer_expands_no_whole_weight(gpu, recipe):
    layer, x = torch.nn.Linear(2048, 8192), torch.ones(1, 2048)
    with torch.no_grad(), bt.emulate(layer, recipe, gpu=gpu):
        layer(x)
        tracemalloc.start()
        layer(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < layer.weight.numel()


def test_the_kernel_builds_for_arm():
    scheme, arm = SCHEMES["nvfp4"], Target("aarch64-unknown-linux-gnu", "generic", ("neon",))
    entry = jit.build(decode._write, (scheme.element, 4, True, scheme.scale, scheme.block), arm)
    assert entry.partition(b"\n")[2][18:20] == (183).to_bytes(2, "little")  # ELF's number for AArch64


@pytest.mark.parametrize("onednn", [True, False])
def test_a_large_product_is_exact_where_nothing_rounds(onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    torch.manual_seed(0)
    x, w = torch.randint(-999, 999, (300, 400)).float(), torch.randint(-4, 5, (500, 400)).float()
    with torch.autocast("cpu", torch.bfloat16):
        found = bt.matmul(x, bt.quantize(w, "mxfp4").T, gpu="ideal")
    assert torch.equal(found.double(), x.double() @ w.double().T)
