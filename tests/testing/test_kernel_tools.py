import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as nnf
from torchao.prototype.mx_formats.kernels import pack_uint4
from torchao.prototype.mx_formats.utils import to_blocked

import bittrue as bt
from bittrue import testing, wmma

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((16, 512), np.float32), RNG.standard_normal((512, 24), np.float32)
A8, B8 = (x.astype(ml_dtypes.float8_e4m3fn) for x in (A, B))


def test_assert_matches_shows_the_first_wrong_element():
    d = bt.matmul(A8, B8, gpu="h100")
    testing.assert_matches(d, A8, B8, gpu="h100")
    testing.assert_matches(torch.from_numpy(d).bfloat16(), A8, B8, gpu="h100")
    right = d.view(np.uint32)[3, 5]
    d.view(np.uint32)[3, 5] += 2
    d[9, 9] = np.nan
    with pytest.raises(AssertionError) as failure:
        testing.assert_matches(d, A8, B8, gpu="h100")
    for words in (
        "2 of 384",
        "(3, 5)",
        f"{right:#x}",
        f"{right + 2:#x}",
        "median size 2",
        "1 of them",
        "a[3, :]",
        "No other",
    ):
        assert words in str(failure.value)


@pytest.mark.parametrize(("every", "parts"), [(128, 1), (None, 4), (128, 2)])
def test_assert_matches_names_the_order_that_would_match(every, parts):
    d = bt.matmul(A8, B8, gpu="h100", promote_every=every, split_k=parts)
    with pytest.raises(AssertionError, match="would match with") as failure:
        testing.assert_matches(d, A8, B8, gpu="h100")
    advice = eval(f"dict({str(failure.value).split('match with ')[1][:-1]})")
    testing.assert_matches(d, A8, B8, gpu="h100", **advice)


def test_bits_are_compared_and_not_values():
    for got, expected in ((0.0, -0.0), (np.nan, -np.nan), (np.float32(1), np.float64(1)), ([1], [[1]])):
        with pytest.raises(AssertionError):
            testing.assert_same_bits(got, expected)
    testing.assert_same_bits(np.nan, -np.nan, any_nan=True)


def test_hard_inputs_reach_the_edges_and_repeat():
    cases = list(testing.hard_inputs("bf16", 16, 16, 32, seed=1))
    d = np.concatenate([bt.matmul(a, b, c, gpu="h100") for _, a, b, c in cases])
    assert all(kind.any() for kind in (np.isnan(d), np.isinf(d), d == 0, (d != 0) & (abs(d) < 2.0**-126)))
    testing.assert_same_bits(next(testing.hard_inputs("bf16", 16, 16, 32, seed=1)).a, cases[0].a)


@pytest.mark.parametrize("shape", [(128, 4), (130, 9), (1, 1)])
def test_layouts_equal_torchaos(shape):
    scales = torch.randint(256, shape, dtype=torch.uint8)
    assert torch.equal(testing.swizzle_scales(scales), to_blocked(scales))
    assert torch.equal(testing.unswizzle_scales(to_blocked(scales), *shape), scales)
    codes = torch.randint(16, (shape[0], 6), dtype=torch.uint8)
    assert torch.equal(testing.pack_fp4(codes), pack_uint4(codes))
    assert torch.equal(testing.unpack_fp4(pack_uint4(codes).view(torch.float4_e2m1fn_x2)), codes)


class Call(torch.nn.Module):
    def forward(self, function, *args, **options):
        return function(*args, **options)


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scaled_calls_run_under_emulate(scheme):
    a, w = (bt.quantize(torch.from_numpy(x), scheme) for x in (A, B.T))
    scale_type = torch.float8_e4m3fn if scheme == "nvfp4" else torch.float8_e8m0fnu
    left, right = (
        q.codes.view(torch.float8_e4m3fn)
        if scheme == "mxfp8"
        else testing.pack_fp4(q.codes).view(torch.float4_e2m1fn_x2)
        for q in (a, w)
    )
    scales = [testing.swizzle_scales(q.scales).view(scale_type) for q in (a, w)]
    with bt.emulate(module := Call(), gpu="b200") as run:
        d = module(torch._scaled_mm, left, right.T, *scales, out_dtype=torch.bfloat16)
    plain = [bt.Quantized.from_codes(scheme, q.codes, q.scales) for q in (a, w)]
    testing.assert_matches(d, plain[0], plain[1].T, gpu="b200")
    assert (run.emulated, run.escaped) == (1, {})
    if scheme == "nvfp4":
        kinds, swizzle = [nnf.ScalingType.BlockWise1x16, nnf.ScalingType.TensorWise], nnf.SwizzleType.SWIZZLE_32_4_4
        both = [[s, torch.tensor(q.global_scale)] for s, q in zip(scales, (a, w), strict=True)]
        with bt.emulate(module, gpu="b200"):
            d = module(nnf.scaled_mm, left, right.T, both[0], kinds, both[1], kinds, swizzle, swizzle)
        testing.assert_matches(d, a, w.T, gpu="b200")


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_scaled_mm_with_float_block_scales():
    a, b = bt.quantize(A, "fp8_group"), bt.quantize(B, "fp8_block", axis=0)
    d = bt.scaled_mm(a.codes.view(A8.dtype), b.codes.view(A8.dtype), a.scales, b.scales, gpu="h100")
    testing.assert_matches(d, a, b, gpu="h100")


@pytest.mark.parametrize(
    ("gpu", "shape", "dtype", "total"),
    [("v100", (32, 8, 16), "fp16", "fp16"), ("h100", (16, 16, 8), "tf32", "fp32"), ("t4", (8, 8, 32), "int4", "int32")],
)
def test_a_wmma_kernel(gpu, shape, dtype, total):
    (m, n, k), memory = shape, {"fp16": np.float16, "tf32": np.float32, "int4": np.int8}[dtype]
    x, w = (RNG.uniform(-7, 7, (rows, 64)).astype(memory) for rows in (m, n))
    a, b = (
        wmma.fragment("matrix_a", *shape, dtype, gpu=gpu),
        wmma.fragment("matrix_b", *shape, dtype, "col_major", gpu=gpu),
    )
    acc = wmma.fragment("accumulator", *shape, total, gpu=gpu)
    wmma.fill(acc, 0)
    for start in range(0, 64, k):
        wmma.load(a, x[:, start : start + k])
        wmma.load(b, w.ravel()[start:], 64)
        wmma.mma_sync(acc, a, b, acc)
    out = torch.from_numpy(np.zeros(m * n, acc.x.dtype))
    wmma.store(out, acc, m, "col_major")
    testing.assert_matches(out.view(n, m).T, x, w.T, gpu=gpu, inputs=dtype, accumulate=total, instruction="wmma")


def half(use, shape=(16, 16, 16)):
    return wmma.fragment(use, *shape, "fp16", gpu="a100")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: wmma.fragment("matrix_a", 16, 16, 16, "bf16", gpu="v100"), "it takes fp16"),
        (lambda: wmma.fragment("matrix_a", 16, 16, 16, "e4m3", gpu="h100"), "no e4m3"),
        (lambda: wmma.fragment("matrix_a", 16, 16, 16, "tf32", gpu="a100"), "it has 16x16x8"),
        (lambda: wmma.fragment("matrix_b", 8, 8, 32, "int4", gpu="t4"), "col_major"),
        (lambda: wmma.load(half("matrix_a"), np.zeros((16, 16))), "not float64"),
        (lambda: wmma.load(half("matrix_a"), np.zeros(999, np.float16), 20), "multiple of 8"),
        (lambda: wmma.load(half("matrix_a"), np.zeros(99, np.float16), 16), "hold 256"),
        (lambda: wmma.mma_sync(*map(half, ("accumulator", "matrix_a", "matrix_b", "accumulator"))), "nothing yet"),
        (lambda: wmma.mma_sync(*map(half, ("matrix_a", "matrix_b", "accumulator", "accumulator"))), "order is"),
        (lambda: wmma.mma_sync(c := half("accumulator"), half("matrix_a", (32, 8, 16)), half("matrix_b"), c), "agree"),
        (lambda: testing.unswizzle_scales(np.zeros(64, np.uint8), 16, 4), "number 512"),
        (lambda: testing.pack_fp4([1, 2, 3]), "even"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bt.BittrueError, match=words):
        call()
