"""The reference checks every fast path."""

import os
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES
from bittrue.kernels.cpu import matmul, panels
from bittrue.kernels.cpu.rows import product as rows
from bittrue.kernels.cpu.steps import fused, grouped
from bittrue.kernels.cpu.steps.aligning import floors_terms
from bittrue.kernels.llvm import jit, threads
from bittrue.kernels.llvm.target import Target
from bittrue.testing import assert_same_bits
from tests.support.datapaths import built_in_datapaths, random_datapath

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _tiled(monkeypatch):
    """The kernel for a few rows has its own tests."""
    monkeypatch.setattr(rows, "MOST", 0)


def check_against_reference(dp, **options):
    rng = np.random.default_rng(zlib.crc32(repr(dp).encode()))
    span, seed = 2 if dp.sparsity else 1, int(rng.integers(1 << 30))
    m, n, k = *rng.integers(2, 7, 2), rng.integers(dp.k + 1, 3 * max(dp.k, 12))
    inputs = [
        bt.Scheme(fmt, dp.block * s, scale=dp.scale) if dp.scale else fmt
        for fmt, s in zip(dp.inputs, (1, span), strict=True)
    ]
    k += -k % 4 * (span - 1)
    lefts = bt.testing.hard_inputs(inputs, m, n, k, accumulate=dp.accumulate, seed=seed)
    rights = bt.testing.hard_inputs(inputs, m, n, k * span, seed=seed)
    for (_, a, _, c), (_, _, b, _) in zip(lefts, rights, strict=True):
        if dp.sparsity:
            layout = bt.sparsify(rng.standard_normal((m, 2 * k)), pattern=dp.sparsity, prune=True)
            a = replace(layout, kept=a)
        for addend in (None, c.astype(np.float16) if dp.accumulate == el.FP32 and rng.random() < 0.3 else c):
            fast, slow = (
                bt.matmul(a, b, addend, datapath=dp, backend=name, **options) for name in ("cpu", "reference")
            )
            assert_same_bits(fast, slow)


@pytest.mark.parametrize("dp", built_in_datapaths())
def test_built_in_datapaths(dp, target):
    check_against_reference(dp)


@pytest.mark.parametrize(
    ("inputs", "pattern"),
    [
        ("fp16", "2:4"),
        ("tf32", "1:2"),
        ("e4m3", "2:4"),
        ("mxfp8", "2:4"),
        ("nvfp4", "4:8"),
        ("mxfp4", "4:8"),
        ("int8", "2:4"),
    ],
)
def test_sparse_datapaths(inputs, pattern, target):
    check_against_reference(replace(bt.datapath("b200", inputs), sparsity=pattern))


@pytest.mark.parametrize("accumulate", ["fp32", "fp64"])
@pytest.mark.parametrize(("a", "b"), [((8, 8), (8, 8)), ((4, 1), (5, 1)), ((6, 3), (4, 3))])
def test_log_datapaths(a, b, accumulate, target):
    dp = bt.Datapath((bt.LogFormat(*a), bt.LogFormat(*b, bias=-3)), accumulate)
    check_against_reference(dp)
    check_against_reference(replace(dp, sparsity="2:4"))


@pytest.mark.parametrize(
    "inputs",
    [("int3", "uint5"), ("int16", "uint16"), ("int16", "int16"), (bt.FloatFormat(4, 2, subnormals=False), "e3m3")],
)
def test_formats_of_your_own(inputs):
    check_against_reference(bt.Datapath(inputs))


@pytest.mark.parametrize("seed", range(60))
def test_random_datapaths(seed):
    rng = np.random.default_rng(seed)
    dp = random_datapath(rng)
    check_against_reference(dp, promote_every=2 * dp.k if rng.random() < 0.2 else None)


@pytest.mark.parametrize(
    "exponent", [-135, -126, -118, -104, -101, -100, -99, -60, 60, 61, 62, 88, 90, 91, 110, 124, 127]
)
def test_the_edges_of_the_quick_path(exponent):
    rng = np.random.default_rng(abs(exponent))
    for share in (0.5, 0.05, 0.99):
        a = rng.choice([-1.5, -1, 0, 1, 1.0078125, 1.99], (4, 96)) * 2.0 ** round(exponent * share)
        b = rng.choice([-1, 0, 1, 1.0078125], (96, 4)) * 2.0 ** (exponent - round(exponent * share))
        a[:, 32:48] = 0
        for c in (None, np.float32(rng.uniform(-1, 1, (4, 4)) * 2.0**exponent)):
            fast, slow = (bt.matmul(a, b, c, gpu="h100", inputs="bf16", backend=name) for name in ("cpu", "reference"))
            assert_same_bits(fast, slow)


@pytest.mark.parametrize(("inputs", "largest"), [("fp16", 2 - 2**-10), ("bf16", 2 - 2**-7), ("e4m3", 1.875)])
def test_sums_that_overflow_32_bits(inputs, largest, target):
    """Products agree in sign and size for a longer run in each row, and in some steps for none."""
    rng = np.random.default_rng(0)
    a = np.where(np.arange(96) % 32 < np.arange(33)[:, None], largest, rng.uniform(-0.1, 0.1, (33, 96)))
    a[:, :32] /= 64  # a c that is near the products in size
    b = np.ones((96, 1)) * [largest, -largest, 1, -1.5]
    assert_same_bits(*(bt.matmul(a, b, gpu="b200", inputs=inputs, backend=name) for name in ("cpu", "reference")))


@pytest.mark.parametrize(("inputs", "terms", "align_bits"), [("e4m3", 32, 13), ("e5m2", 16, 15), ("fp16", 32, 14)])
def test_sums_that_are_floored_and_then_put_right(inputs, terms, align_bits, target):
    """Negative products that are whole units, ones far below a unit, zeros, and sums that fill the accumulator."""
    rng, dp = np.random.default_rng(terms), bt.Datapath(inputs, terms=terms, align_bits=align_bits)
    assert floors_terms(dp)
    assert not floors_terms(replace(dp, align_bits=align_bits + 2))
    a, b = (rng.choice([-1.999, -1, 0, 1, 1.25, 1.999], (9, 96)) * 2.0 ** rng.integers(-9, 7, (9, 96)) for _ in "ab")
    a[0], b[0], b[1] = (bt.cast([1.999], inputs, rounding="toward_zero") * sign for sign in (1, 1, -1))
    for c in (None, np.float32(rng.standard_normal((9, 9)) * 2.0 ** rng.integers(-20, 20, (9, 9)))):
        assert_same_bits(*(bt.matmul(a, b.T, c, datapath=dp, backend=name) for name in ("cpu", "reference")))


@pytest.mark.parametrize(
    ("gpu", "inputs"), [("mi100", "fp16"), ("mi250x", "fp16"), ("mi300x", "bf16"), ("mi300x", "e5m2fnuz")]
)
@pytest.mark.parametrize("decades", [1, 12])
def test_amds_quick_steps(gpu, inputs, decades, target):
    rng = np.random.default_rng(decades)
    a, b = (rng.standard_normal((6, 64)) * 10 ** rng.uniform(-decades, 0, (6, 64)) for _ in "ab")
    a[1], a[2, ::2], a[3, 16:32] = 0, 0, 0
    c = np.float32(rng.standard_normal((6, 6)) * [1e-42, 1e-33, 1e-9, 1, 1e9, np.inf])
    for addend in (None, c):
        fast, slow = (bt.matmul(a, b.T, addend, gpu=gpu, inputs=inputs, backend=name) for name in ("cpu", "reference"))
        assert_same_bits(fast, slow)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("spread", [0, 6, 9, 12, 18])
def test_fp4_steps_on_both_sides_of_what_float32_holds(scheme, spread, target):
    rng, record, sides = np.random.default_rng(spread), SCHEMES[scheme], []
    for _ in "ab":
        shape = 5, 256 // record.block
        sizes = 2.0 ** (6 - spread / 2 * rng.integers(0, 2, shape)) * rng.uniform(1, 2, shape)
        sides.append(bt.Quantized.from_codes(scheme, rng.integers(0, 16, (5, 256)), bt.encode(sizes, record.scale)))
    for c in (None, np.float32(rng.standard_normal((5, 5)) * 10 ** rng.uniform(-9, 3, (5, 5)))):
        operands = sides[0], sides[1].T, c
        assert_same_bits(*(bt.matmul(*operands, gpu="b200", backend=name) for name in ("cpu", "reference")))


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("spread", range(0, 22, 3))
@pytest.mark.parametrize("order", [1, -1])
def test_the_edge_of_the_quick_fp4_path(scheme, spread, order, target):
    """Full blocks build a large sum, and small ones, after or before them, lie just above or below where it cuts."""
    rng, record = np.random.default_rng(spread), SCHEMES[scheme]
    for align_bits in (35, 28, 20, 12):
        dp, sides = replace(bt.datapath("b200", scheme), align_bits=align_bits), []
        for _ in "ab":
            codes = np.concatenate([np.full((3, 128), 7), rng.integers(0, 16, (3, 128))], 1)
            sizes = np.repeat([2.0**6, 2.0 ** (6 - spread / 2)], 128 // record.block) * rng.uniform(
                1, 2, (3, 256 // record.block)
            )
            sides.append(bt.Quantized.from_codes(scheme, codes[:, ::order], bt.encode(sizes[:, ::order], record.scale)))
        for c in (None, (rng.integers(-(2**24), 2**24, (3, 3)) >> spread) * 2.0 ** rng.integers(-24, 9)):
            operands = sides[0], sides[1].T, None if c is None else c.astype(np.float32)
            assert_same_bits(*(bt.matmul(*operands, datapath=dp, backend=name) for name in ("cpu", "reference")))


@pytest.mark.parametrize("inputs", ["fp16", "bf16", "e5m2", "mxfp8", "mxfp4", "nvfp4"])
def test_activations_with_outliers_and_zeros_stay_on_the_quick_path(inputs, monkeypatch, tmp_path):
    def poisoned(step, _):
        step.tile.acc[0] = step.tile.code.constant(np.nan, step.tile.acc.element)

    monkeypatch.setenv("BITTRUE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused._Steps, "general", poisoned)
    monkeypatch.setattr(grouped._Step, "general", poisoned)
    monkeypatch.setattr(jit, "_kernel", jit._kernel.__wrapped__)
    rng = np.random.default_rng(0)
    decades = 4 if "fp4" in inputs else 15
    a = rng.standard_normal((64, 256)) * 10 ** rng.uniform(3 - decades, 3, (64, 256)) * (rng.random((64, 256)) < 0.5)
    a[:, 32:96] = a[5] = 0
    b = rng.standard_normal((256, 64)) * 0.02
    assert np.isfinite(bt.matmul(a, b, gpu="b200", inputs=inputs)).all()
    assert np.isfinite(bt.matmul(a, b, np.ones(64), gpu="b200", inputs=inputs)).all()
    if inputs != "nvfp4":  # whose c is added after the tensor scale
        assert np.isnan(bt.matmul(a, b, np.full(64, 2.0**100), gpu="b200", inputs=inputs)).any()


@pytest.mark.parametrize("inputs", ["bf16", "nvfp4", "mxfp6", "fp8_group", "int8", "fp64"])
def test_tiles_slabs_batches_and_threads_change_nothing(inputs, target, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 1, 70, 150)) * 9, rng.standard_normal((3, 150, 67)) * 9
    if inputs not in ("bf16", "int8", "fp64"):
        a, b = bt.quantize(a, inputs), bt.quantize(b, inputs, axis=-2)
    whole = bt.matmul(a, b, gpu="b200", inputs=inputs)
    for count, slab in (("1", 1), ("5", 70_000), ("3", 1 << 20)):
        monkeypatch.setenv("BITTRUE_THREADS", count)
        monkeypatch.setattr(matmul, "SLAB", slab)
        assert_same_bits(bt.matmul(a, b, gpu="b200", inputs=inputs), whole)

    def some(x, index):
        if isinstance(x, np.ndarray):
            return x[index]
        return bt.Quantized.from_codes(inputs, x.codes[index], x.scales[index], x.global_scale, x.axis)

    assert_same_bits(bt.matmul(some(a, np.s_[..., 69:, :]), b, gpu="b200", inputs=inputs), whole[..., 69:, :])
    few = some(a, np.s_[..., ::23, :]), some(b, np.s_[..., ::11])
    assert_same_bits(whole[..., ::23, ::11], bt.matmul(*few, gpu="b200", inputs=inputs, backend="reference"))


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP is GNU's only on Linux")
def test_kernels_run_on_torchs_own_threads(monkeypatch):
    monkeypatch.setenv("BITTRUE_THREADS", "2")
    monkeypatch.setattr(threads, "_pool", None)
    x = np.ones((99, 99), np.float16)
    assert (bt.matmul(x, x, gpu="h100") == 99).all()


def test_callers_on_several_threads():
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal((200, 200)).astype(np.float16) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: bt.matmul(x, x, gpu="a100"), operands))
    for x, result in zip(operands, results, strict=True):
        assert_same_bits(result, bt.matmul(x, x, gpu="a100"))


def test_flush_to_zero_in_the_caller_changes_nothing():
    a = np.full((1, 16), 2.0**-70, np.float32)
    torch.set_flush_denormal(True)
    try:
        d = bt.matmul(a, a.T, gpu="h100", inputs="bf16")
    finally:
        torch.set_flush_denormal(False)
    assert d.item() == 2.0**-136


def test_working_memory_is_bounded_by_the_slabs():
    a = np.ones((64, 4096), np.float16)
    b = np.ones((4096, 8192), np.float16)  # 200 MB if it were packed whole
    tracemalloc.start()
    d = bt.matmul(a, b, gpu="h100")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (d == 4096).all()
    assert peak < matmul.SLAB + 3 * d.nbytes


@pytest.mark.parametrize("inputs", ["bf16", "nvfp4", "int8"])
def test_kernels_build_for_arm(inputs):
    arm, dp = Target("aarch64-unknown-linux-gnu", "generic", ("neon", "dotprod")), bt.datapath("b200", inputs)
    layout = matmul._kind(dp).layouts(dp)[0]
    for writer, records in (
        (matmul._tiles, (dp, False, False, False)),
        (panels.pack, (layout, 8, True, False, dp.scale, dp.block)),
    ):
        machine_code = jit.build(writer, records, arm).partition(b"\n")[2]
        assert machine_code[18:20] == (183).to_bytes(2, "little")  # ELF's number for AArch64


PROGRAM = """
import sys, numpy as np, bittrue as bt
from bittrue.kernels.llvm import jit
if "cached" in sys.argv:
    jit.build = None
x = np.ones((99, 99), np.float16)
print(bt.matmul(x, x, gpu="h100").sum(), "torch" in sys.modules)
"""


def start(cache, *arguments):
    environment = os.environ | {"BITTRUE_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_cache_survives_rival_processes_and_damage(tmp_path):
    right = (f"{99.0**3} False\n", "")
    assert [process.communicate() for process in [start(tmp_path) for _ in range(4)]] == [right] * 4
    assert start(tmp_path, "cached").communicate() == right
    for entry in tmp_path.iterdir():
        assert entry.suffix == ".kernel"
        entry.write_bytes(entry.read_bytes()[:-40])
    assert start(tmp_path).communicate() == right


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    out, error = start(tmp_path / "file/cache").communicate()
    assert out.startswith(str(99.0**3))
    assert error.count("Kernels cannot be cached") == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    program = f"import torch, os\n{PROGRAM}\nif os.fork(): os.wait()\nelse: print(bt.matmul(x, x, gpu='h100').sum())"
    done = subprocess.run(
        [sys.executable, "-u", "-c", program], capture_output=True, text=True, timeout=120, check=True
    )
    assert done.stdout.count(str(99.0**3)) == 2


FORK_IN_A_BUILD = """
import os, signal, threading, numpy as np, bittrue as bt
from bittrue.kernels.llvm import jit
x, build, building, forking = np.ones((9, 9), np.float16), jit.build, threading.Event(), threading.Event()
def held(*arguments):
    building.set()
    forking.wait()
    return build(*arguments)
jit.build = held
os.register_at_fork(before=forking.set)
threading.Thread(target=lambda: bt.matmul(x, x, gpu="h100")).start()
building.wait()
if os.fork():
    os.wait()
else:
    signal.alarm(100)
    print(bt.matmul(x, x, gpu="a100").sum(), flush=True)
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_build_can_build(tmp_path):
    environment = os.environ | {"BITTRUE_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", FORK_IN_A_BUILD], env=environment, text=True) == "729.0\n"


def test_an_edit_in_a_sub_folder_changes_the_key_of_the_cache(tmp_path):
    package = shutil.copytree(Path(bt.__file__).parent, tmp_path / "bittrue")

    def entries():
        settings = {"PYTHONPATH": str(tmp_path), "BITTRUE_CACHE_DIR": str(tmp_path / "cache")}
        program = "import bittrue as bt; bt.cast([1.0], 'e4m3')"
        subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
        return len(list((tmp_path / "cache").iterdir()))

    first = entries()
    assert entries() == first > 0
    with (package / "kernels/triton/steps.py").open("a") as file:
        file.write("# an edit\n")
    assert entries() == 2 * first
