import ml_dtypes
import numpy as np
import pytest
import torch
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

import bittrue as bt
from bittrue.testing import assert_same_bits

F = np.float32
RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((40, 328), F), RNG.standard_normal((328, 35), F)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.float32])
def test_values_and_metadata_equal_torchs(dtype):
    pattern = "1:2" if dtype == torch.float32 else "2:4"
    w = torch.from_numpy(RNG.integers(-9, 9, (64, 128)) * (RNG.random((64, 128)) < 0.5)).to(dtype)
    w = bt.sparsify(w, pattern=pattern, prune=True).to_dense()
    values, metadata = sparse_semi_structured_from_dense_cutlass(w)
    sparse = bt.sparsify(w, pattern=pattern)
    assert_same_bits(sparse.values, values)
    assert_same_bits(sparse.cutlass_metadata(), metadata)
    assert_same_bits(sparse.to_dense(), w)


@pytest.mark.parametrize(
    ("w", "pattern", "kept", "word"),
    [
        ([1, 2, 0, 0, 0, 3, 0, 4, 0, 0, 0, 0, 5, 0, 0, 0], "2:4", [1, 2, 3, 4, 0, 0, 5, 0], 0x8ED4),
        ([1, 0, 0, 2, 0, 0, 3, 0], "1:2", [1, 2, 0, 3], 0x4EE4),
        ([-0.0, -0.0, 3, 4], "2:4", [3, 4], 0xE),
        ([0, 0, 1, 0, 0, 0, 2, 3], "4:8", [1, 0, 2, 3], 0xD),
    ],
)
def test_known_metadata(w, pattern, kept, word):
    values, metadata = bt.sparsify(F(w), pattern=pattern)
    assert (values.tolist(), metadata.view(np.uint16).tolist()) == (kept, [word])


def test_pruning_is_by_request_and_keeps_the_largest():
    w = F([[0, 0, 0, 0, 1, -5, 2, 2, np.nan, 9, 8]]).T
    with pytest.raises(bt.BittrueError, match=r"index \(4, 0\).*prune=True"):
        bt.sparsify(w, axis=0)
    assert_same_bits(bt.sparsify(w, axis=0, prune=True).to_dense()[:, 0], F([0, 0, 0, 0, 0, -5, 2, 0, np.nan, 9, 0]))
    with pytest.raises(bt.BittrueError, match="not 4:8 sparse"):
        bt.sparsify(F([1, 0, 1, 0, 1, 0, 1, 0]), "nvfp4")


def test_steps_count_stored_products():
    sparse, x = bt.sparsify(W.astype(np.float16), prune=True), X.astype(np.float16)
    d = bt.matmul(sparse, x, gpu="a100")
    picked = [x[np.flatnonzero(row)] for row in sparse.to_dense()]
    assert_same_bits(d, np.stack([bt.matmul(*pair, gpu="a100") for pair in zip(sparse.values, picked, strict=True)]))
    assert (d != bt.matmul(sparse.to_dense(), x, gpu="a100")).any()
    assert_same_bits(bt.matmul(x.T, sparse.T, gpu="a100"), d.T)


def test_an_unselected_nan_has_no_effect():
    sparse = bt.sparsify(np.float16([1, 0, 0, 2]))
    assert bt.matmul(sparse, np.float16([3, np.nan, np.inf, 4]), gpu="b200") == 11


@pytest.mark.parametrize("options", [{}, {"split_k": 2}])
@pytest.mark.parametrize(
    "scheme", ["fp8", "fp8_row", "fp8_group", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int8", "vsquant"]
)
def test_any_scheme(scheme, options):
    sparse = bt.sparsify(W, scheme, prune=True)
    inputs, gpu = (sparse.values.scheme,) * 2, "a100" if scheme == "vsquant" else "b200"
    d = bt.matmul(sparse, X, gpu=gpu, inputs=inputs, **options)
    assert_same_bits(d[:, :3], bt.matmul(sparse, X, gpu=gpu, inputs=inputs, backend="reference", **options)[:, :3])
    np.testing.assert_allclose(d, bt.matmul(sparse, X, gpu="ideal", inputs=inputs), atol=1e-4)
    assert np.linalg.norm(d - sparse.to_dense() @ X) < 0.15 * np.linalg.norm(d)


def test_weight_only_and_size():
    sparse, x = bt.sparsify(W[:, :256], "nf4", prune=True), X[:256].astype(ml_dtypes.bfloat16)
    assert sparse.nbytes == 40 * 256 * (4.5 / 2 + 1) / 8
    assert_same_bits(bt.matmul(sparse, x, gpu="a100"), bt.matmul(sparse, F(x), gpu="a100", inputs="bf16"))


@pytest.mark.parametrize(("recipe", "scheme"), [("fp8+2:4", "fp8"), ("nvfp4+4:8", "nvfp4")])
def test_a_sparse_recipe_has_the_bits_of_matmul(recipe, scheme):
    layer = torch.nn.Linear(328, 40, bias=False)
    with bt.emulate(layer, recipe, gpu="b200"):
        y = layer(torch.from_numpy(X.T))
    assert_same_bits(y, bt.matmul(X.T, bt.sparsify(layer.weight, scheme, prune=True).T, gpu="b200", inputs=scheme))


def test_a_gpu_without_sparsity_multiplies_the_zeros():
    layer, x = torch.nn.Linear(328, 40, bias=False), torch.from_numpy(X.T)
    with bt.emulate(layer, "fp16+2:4", gpu="v100", fallback=True) as run:
        y = layer(x)
    assert_same_bits(y, bt.matmul(x, bt.sparsify(layer.weight, prune=True).to_dense().T, gpu="v100", inputs="fp16"))
    assert "dense" in run.notes[0]


def test_unmeasured_sparsity_is_told():
    with pytest.warns(bt.BittrueWarning, match="sparse instructions"):
        bt.matmul(bt.sparsify(W, prune=True), X, gpu="l40s", inputs="bf16")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda s: bt.matmul(s, X, gpu="v100", inputs="fp16"), "2:4 sparse fp16.*a100"),
        (lambda s: bt.matmul(s, X, gpu="a100", inputs="tf32"), "reads the pattern 1:2"),
        (lambda s: bt.matmul(s, s.T, gpu="a100"), "Only one operand"),
        (lambda s: bt.matmul(X[:, :1].repeat(40, 1), s, gpu="a100"), "axis=0"),
        (lambda s: bt.matmul(s, bt.quantize(X, "mxfp8", axis=0), gpu="b200", inputs="mxfp8"), "block=64"),
        (lambda s: bt.quantize(s, "fp8"), r"sparsify\(w, scheme\)"),
        (lambda s: s.cutlass_metadata(), "multiple of 32 rows"),
        (lambda s: bt.sparsify(W, pattern="3:4"), "2:4, 4:8, 1:2"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bt.BittrueError, match=words):
        call(bt.sparsify(W, prune=True))


@pytest.mark.parametrize(
    ("instruction", "terms"), [("mma.sp.m16n8k16", 8), ("mma.sp.m16n8k32", 16), ("mma.m16n8k16", 16)]
)
def test_a_sparse_shape_counts_the_dense_operands_k(instruction, terms):
    sparse, dp = bt.sparsify(W, prune=True), bt.Datapath("bf16", terms=terms, floor=-133)
    d = bt.matmul(sparse, X, gpu="h100", inputs="bf16", instruction=instruction)
    assert_same_bits(d, bt.matmul(sparse, X, datapath=dp))
