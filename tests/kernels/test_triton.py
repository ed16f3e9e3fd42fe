"""The reference checks the Triton kernels: on a GPU if there is one, and otherwise a sample in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats import elements as el
from bittrue.hardware.arithmetic.datapath import AMD
from bittrue.testing import assert_same_bits
from tests.support import h100
from tests.support.datapaths import built_in_datapaths, random_datapath
from tests.support.places import ROOT

pytest.importorskip("triton", reason="Triton is optional, and not installed")
from bittrue.kernels.triton import matmul

pytestmark = [
    pytest.mark.usefixtures("triton_runs"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::bittrue.BittrueWarning"),
]
ON_GPU = torch.cuda.is_available()


def stacked(parts):
    if isinstance(parts[0], np.ndarray):
        return np.stack(parts)
    codes, scales = (np.stack([getattr(q, name) for q in parts]) for name in ("codes", "scales"))
    return bt.Quantized.from_codes(parts[0].scheme, codes, scales, axis=parts[0].axis + 1)


def check_against_reference(dp, **options):
    """Every kind of hard input, as one batch."""
    rng = np.random.default_rng(zlib.crc32(repr(dp).encode()))
    span, seed = 2 if dp.sparsity else 1, int(rng.integers(1 << 30))
    m, n, k = *rng.integers(3, 6, 2), rng.integers(dp.k + 1, max(2 * dp.k, 12) + 1)
    k += -k % 4 * (span - 1) + options.get("promote_every", 0)
    inputs = [
        bt.Scheme(fmt, dp.block * s, scale=dp.scale) if dp.scale else fmt
        for fmt, s in zip(dp.inputs, (1, span), strict=True)
    ]
    _, a, _, c = zip(*bt.testing.hard_inputs(inputs, m, n, k, accumulate=dp.accumulate, seed=seed), strict=True)
    b = [case.b for case in bt.testing.hard_inputs(inputs, m, n, k * span, seed=seed)]
    a, b, c = stacked(a), stacked(b), stacked(c)
    if dp.sparsity:
        a = replace(bt.sparsify(rng.standard_normal((len(c), m, 2 * k)), pattern=dp.sparsity, prune=True), kept=a)
    c = np.stack([c, np.zeros_like(c)])
    c = c.astype(np.float16) if dp.accumulate == el.FP32 and rng.random() < 0.3 else c
    b = stacked([b, b])
    assert_same_bits(*(bt.matmul(a, b, c, datapath=dp, backend=name, **options) for name in ("triton", "reference")))


def covered_datapaths():
    """In the interpreter, one pair of inputs for each way to add."""
    found = {}
    for case in built_in_datapaths():
        dp = case.values[0]
        way = dp.kind, dp.accumulate, dp.align_bits, dp.scale, dp.block, dp.c_last, dp.saturate
        if dp.kind not in AMD:
            found.setdefault(dp if ON_GPU else (*way, dp.inputs[0].emax > 100), case)
    return list(found.values())


@pytest.mark.parametrize("dp", covered_datapaths())
def test_built_in_datapaths(dp):
    check_against_reference(dp)


@pytest.mark.parametrize(
    ("inputs", "pattern"),
    [("fp16", "2:4"), ("tf32", "1:2"), ("mxfp8", "2:4"), ("nvfp4", "4:8"), ("mxfp4", "4:8"), ("int8", "2:4")],
)
def test_sparse_datapaths(inputs, pattern):
    check_against_reference(replace(bt.datapath("b200", inputs), sparsity=pattern))


@pytest.mark.parametrize("seed", range(60 if ON_GPU else 16))
def test_random_datapaths(seed):
    rng = np.random.default_rng(seed)
    dp = random_datapath(rng)
    dp = replace(dp, terms=dp.terms + -dp.terms % 4) if dp.sparsity else dp
    check_against_reference(dp, **({"promote_every": 2 * dp.k} if rng.random() < 0.2 else {}))


@pytest.mark.parametrize(
    "dp",
    [
        bt.Datapath(("int3", "uint8")),
        bt.Datapath("uint8", terms=256),
        bt.Datapath((bt.FloatFormat(4, 2, subnormals=False), "e3m3"), terms=5),
        bt.Datapath("fp32", terms=3, align_bits=47, scale="e8m0"),
        replace(bt.datapath("b200", "nvfp4"), align_bits=12, accumulate="bf16", rounding="up", floor=None),
        replace(bt.datapath("b200", "mxfp4"), align_bits=37, floor=None),
    ],
)
def test_datapaths_of_your_own(dp):
    check_against_reference(dp)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("e4m3", {"promote_every": 64}),
        ("bf16", {"split_k": 2}),
        ("nvfp4", {"split_k": 2}),
        (bt.Scheme("e4m3", 32, rows=2), {}),
        ("vsquant", {"gpu": "a100"}),
        ("fp8_row", {}),
    ],
)
def test_the_order_along_k_and_the_epilogue(inputs, options):
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((3, 70), (70, 5), 5))
    options = {"gpu": "b200", "inputs": inputs} | options
    assert_same_bits(*(bt.matmul(a, b, c, backend=name, **options) for name in ("triton", "reference")))


@pytest.mark.parametrize("inputs", ["bf16", "nvfp4", "mxfp4", "mxfp6", "fp8_group", "int8"][: None if ON_GPU else 2])
def test_tiles_slabs_and_batches_change_nothing(inputs, monkeypatch):
    rng, (m, n, k) = np.random.default_rng(0), (1100, 700, 300) if ON_GPU else (70, 67, 16)
    a, b = (rng.standard_normal(shape) * 2.0 ** rng.integers(-9, 4, shape) for shape in ((2, 1, m, k), (2, k, n)))
    c = rng.integers(-99, 99, (m, n))
    expected = bt.matmul(a, b, c, gpu="b200", inputs=inputs, backend="cpu")
    assert_same_bits(bt.matmul(a, b, c, gpu="b200", inputs=inputs, backend="triton"), expected)
    monkeypatch.setattr(matmul, "SLAB", 1 << 21 if ON_GPU else 1)
    assert_same_bits(bt.matmul(a[0, 0], b, c, gpu="b200", inputs=inputs, backend="triton"), expected[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "mi300x", "inputs": "fp16"}, "do not cover the staged datapath"),
        ({"datapath": bt.Datapath("lns8")}, "do not cover the log datapath"),
        ({"datapath": bt.Datapath("int12")}, "more than 8 bits"),
        ({"datapath": bt.Datapath("fp16", align_bits=46)}, "align_bits=46"),
        ({"gpu": "ideal"}, "needs no backend"),
    ],
)
def test_what_has_no_kernel_is_refused(options, message):
    with pytest.raises(bt.BittrueError, match=message):
        bt.matmul(np.ones((2, 2)), np.ones((2, 2)), backend="triton", **options)


def test_captures(shared):
    spec = importlib.util.spec_from_file_location("replay", shared / "checks/replay.py")
    spec.loader.exec_module(replay := importlib.util.module_from_spec(spec))
    cases = list(replay.cases(shared / "captures", "triton"))
    sample = "h100_e4m3 fp32", "a100_m16n8k16_bf16", "rtx5070ti_nvfp4", "rtx5070ti_mxfp8", "v100_m8n8k4_fp16_acc16"
    cases = [case for case in cases if ON_GPU or case[0].startswith(sample)]
    assert len(cases) >= len(sample)
    for name, call, expected in cases:
        assert (replay.bits(call(backend="triton")) == replay.bits(expected)).all(), name


@pytest.mark.parametrize("name", list(h100.INSTRUCTIONS)[:: 1 if ON_GPU else 40])
def test_our_own_captures(name):
    h100.replay(name, "triton")


@pytest.mark.parametrize("sm", [90, 80])
def test_the_kernels_compile(sm, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = ROOT / "tests/support/compile_triton.py"
    done = subprocess.run([sys.executable, program, str(sm)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"_pack", "_tiles", "_convert"}
