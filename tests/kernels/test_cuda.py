"""CUDA tensors give the host's bits, and stay on their GPU. With no GPU, CPU tensors stand in, and are interpreted."""

import copy
import json
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES
from bittrue.kernels import device
from bittrue.kernels.resident import Resident
from bittrue.quant import arrays
from bittrue.testing import assert_same_bits
from tests.support.models import Apply, build, error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::bittrue.BittrueWarning")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture
def downloads(triton_runs, monkeypatch):
    """Makes torch tensors take the GPU's way, however few their blocks. Gives the size of each copy to the host."""
    monkeypatch.setattr("bittrue.kernels.triton.elementwise._FEW", 0)
    if not ON_GPU:
        monkeypatch.setattr(arrays, "stays", lambda tensor: True)
    sizes, fetch = [], Resident.__array__
    monkeypatch.setattr(
        Resident, "__array__", lambda x, *given, **more: sizes.append(x.size) or fetch(x, *given, **more)
    )
    return sizes


def sent(x):
    return arrays.restore(np.array(x), DEVICE)


def check(result, expected):
    assert result.device.type == DEVICE
    assert_same_bits(result, expected)


def awkward(fmt, dtype=np.float32):
    """Ties and their neighbours in `fmt`, then any bits at all."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, (1 << fmt.bits) - 1, 200)
    middles = ((bt.decode(codes, fmt).astype(float) + bt.decode(codes + 1, fmt)) / 2).astype(dtype)
    near = [middles, np.nextafter(middles, np.inf), np.nextafter(middles, -np.inf), bt.decode(codes, fmt)]
    raw = np.frombuffer(rng.bytes(2400), dtype)
    x = np.concatenate([*near, raw, [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -5e-324, 2 * fmt.max]]).astype(dtype)
    return x if fmt.nan_code else x[~np.isnan(x)]


FORMATS = ["e4m3", "e5m2", "e2m1", "bf16", "fp16", "tf32", "fp32", "e8m0", "ue4m3", "e4m3fnuz", "int4", "mxint8"]
OWN = [bt.FloatFormat(4, 2, subnormals=False), bt.FloatFormat(3, 2, bias=-9), bt.IntFormat(32, signed=False), el.INT32]


@pytest.mark.parametrize("fmt", [*map(el.get_format, FORMATS), *OWN], ids=str)
def test_casts(fmt, downloads):
    for i, rounding in enumerate(el.ROUNDINGS):
        for saturate in (False, True):
            x, options = awkward(fmt, "fd"[(i + saturate) % 2]), {"rounding": rounding, "saturate": saturate, "seed": 7}
            check(bt.encode(sent(x), fmt, **options), bt.encode(x, fmt, **options))
    check(bt.cast(sent(x), fmt), bt.cast(x, fmt))
    assert not downloads
    codes = np.random.default_rng(0).integers(0, 1 << fmt.bits, 3000)
    check(bt.decode(sent(codes), fmt), bt.decode(codes, fmt))


VARIED = [
    *({"scheme": name} for name in SCHEMES),
    *({"scheme": "nvfp4", "scale_rule": rule} for rule in SCHEMES["nvfp4"].rules[1:]),
    *({"scheme": "fp8_group", "scale_rule": rule} for rule in ("te", "te_pow2")),
    {"scheme": "mxfp4", "scale_rule": "even", "rounding": "stochastic", "seed": 3},
    {"scheme": "nvfp4", "amax": 3.0},
    {"scheme": "fp8", "amax": 3.0},
    {"scheme": "int4", "clip": "mse"},
    {"scheme": "int3", "block": 7, "axis": 1},
]


@pytest.mark.parametrize("options", VARIED, ids=lambda options: "-".join(map(str, options.values())))
def test_quantisers(options, downloads):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 5, 150)) * 2.0 ** rng.integers(-6, 6, (2, 5, 1))
    x[0, 0, :40], x[0, 1, :3] = 0, -0.0
    wild = x * 2.0 ** rng.integers(-140, 120, (2, 5, 1))
    wild[1, 0, 3], wild[1, 1, 70] = np.nan, np.inf
    for given in (x.astype(arrays.dtype_of(el.BF16)), wild.astype(np.float32)):
        found, expected = bt.quantize(sent(given), **options), bt.quantize(given, **options)
        check(found.codes, expected.codes)
        check(found.scales, expected.scales)
        check(found.dequantize(), expected.dequantize())
        check(replace(expected, device=DEVICE).beside(arrays.to_array(sent(x))).dequantize(), expected.dequantize())
        assert found.nbytes == expected.nbytes
    assert max(downloads, default=0) < x.size / 4


@pytest.mark.parametrize("inputs", ["bf16", "tf32", "int8", "fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"])
def test_products_stay_on_the_device(inputs, downloads):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-99, 99, shape).astype("f4") for shape in ((2, 9, 32), (11, 32), (9, 11)))
    a[0, 0, 0], c = (1, c.astype(np.int32)) if inputs == "int8" else (np.inf, c)
    options = {"gpu": "b200", "inputs": inputs}
    check(bt.matmul(sent(a), sent(b).T, sent(c), **options), bt.matmul(a, b.T, c, **options))
    assert max(downloads, default=0) <= 18  # a number for each row


@pytest.mark.parametrize(
    "options",
    [
        {"gpu": "mi300x", "inputs": "fp16"},
        {"datapath": bt.Datapath("lns8"), "inputs": "lns8"},
        {"gpu": "h100", "inputs": "fp16", "accumulate": "fp16", "split_k": 2},
        {"gpu": "h100", "inputs": "fp8_row", "backend": "cpu"},
        {"gpu": "h100", "inputs": "fp8", "backend": "reference"},
        {"gpu": "ideal", "inputs": "mxfp4"},  # whose sums are exact
        {"gpu": "ideal", "backend": "cpu"},
    ],
)
def test_every_other_way_takes_device_tensors(options, downloads):
    a, b, c = (np.random.default_rng(0).standard_normal(shape, "f") for shape in ((3, 20), (20, 4), 4))
    check(bt.matmul(sent(a), sent(b), sent(c), **options), bt.matmul(a, b, c, **options))
    if options.get("inputs") != "fp16":
        scheme = options.get("inputs", "nvfp4")
        found = bt.matmul(bt.quantize(sent(a), scheme), bt.quantize(b, scheme, axis=0), **options)
        check(found, bt.matmul(bt.quantize(a, scheme), bt.quantize(b, scheme, axis=0), **options))


def test_sparse_vector_and_empty_operands(downloads):
    w, x = np.random.default_rng(0).standard_normal((2, 8, 8)).astype(np.float16)
    for call in (
        lambda w, x: bt.matmul(x, bt.sparsify(w, prune=True).T, gpu="a100"),
        lambda w, x: bt.matmul(bt.quantize(w, "int4"), x[0], gpu="a100"),
        lambda w, x: bt.matmul(w[0], x[0], gpu="a100"),
        lambda w, x: bt.matmul(w[:, :0], x[:0], x, gpu="a100"),
        lambda w, x: bt.matmul(w[:0], x, gpu="b200", inputs="nvfp4"),
    ):
        check(call(sent(w), sent(x)), call(w, x))


def test_scaled_mm(downloads):
    rng, fp8 = np.random.default_rng(0), arrays.dtype_of(el.E4M3)
    a, b = (rng.standard_normal(shape).astype(fp8) for shape in ((9, 32), (32, 8)))
    rows = a, b, rng.random((9, 1), "f"), rng.random((1, 8), "f")
    bias = rng.random(8, "f")
    check(bt.scaled_mm(*map(sent, rows), gpu="h100", bias=sent(bias)), bt.scaled_mm(*rows, gpu="h100", bias=bias))
    pairs = rng.integers(0, 256, (2, 8, 16), np.uint8)
    scales = bt.testing.swizzle_scales(rng.random((8, 2)).astype(fp8))
    fp4, options = (pairs[0], pairs[1].T, scales, scales), {"gpu": "b200", "out": "e4m3"}
    check(bt.scaled_mm(*map(sent, fp4), **options), bt.scaled_mm(*fp4, **options))
    assert max(downloads, default=0) < 64


def layers(x, dy, model, recipe, gpu, device):
    """Two products and their gradients, with nothing between them that rounds."""
    model, x = copy.deepcopy(model).to(device), x.to(device, copy=True).requires_grad_()
    with bt.emulate(model, recipe, gpu=gpu) as run:
        (y := model(x)).backward(dy.to(device))
    assert (run.emulated, run.escaped) == (6, {})
    return y, x.grad, model[0].weight.grad


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8", "mxfp4", "w4a16", "fp8+2:4"][: None if ON_GPU else 2])
def test_emulate(recipe, request):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 16, False), torch.nn.ReLU(), torch.nn.Linear(16, 16, False))
    given = torch.randn(16, 32), torch.randn(16, 16), model, recipe, "b200"
    expected = layers(*given, "cpu")
    downloads = request.getfixturevalue("downloads")
    for pair in zip(layers(*given, DEVICE), expected, strict=True):
        check(*pair)
    assert max(downloads, default=0) <= 32 or "2:4" in recipe  # which the host prunes


@pytest.mark.parametrize(
    ("recipe", "gpu"), [("nvfp4", "ideal"), ("nvfp4a16", "b200"), ("fp8", "h100")][: None if ON_GPU else 1]
)
def test_a_language_model(recipe, gpu, request):
    """Softmax and the norms differ in their last bits on a GPU, and a few codes then do."""
    torch.manual_seed(0)
    model, ids = build("llama")
    with torch.no_grad(), bt.emulate(model, recipe, gpu=gpu):
        expected = model(ids).logits
    downloads = request.getfixturevalue("downloads")
    with torch.no_grad(), bt.emulate(model.to(DEVICE), recipe, gpu=gpu) as run:
        found = model(ids.to(DEVICE)).logits
    assert error(found.cpu(), expected) < 0.02
    assert (run.escaped, max(downloads, default=0) <= 96) == ({}, True)


@pytest.mark.parametrize(
    "recipe", ["te_nvfp4", "te_fp8_delayed", "te_fp8_block", "w4a16+octav+mad"][: None if ON_GPU else 1]
)
def test_training(recipe, request):
    """Two steps, so that the second has the first's scales, and other random bits."""
    torch.manual_seed(0)
    start, x, dy = torch.nn.Linear(16, 16, False), torch.randn(16, 16), torch.randn(16, 16)

    def steps(device):
        layer, given = copy.deepcopy(start).to(device), x.to(device, copy=True).requires_grad_()
        with bt.emulate(layer, recipe, gpu="b200", health=2) as run:
            for _ in range(2):
                layer(given).backward(dy.to(device))
        return given.grad, layer.weight.grad, (run.state_dict(), [reading[:-1] for reading in run.health])

    *expected, notes = steps("cpu")
    request.getfixturevalue("downloads")
    *found, our_notes = steps(DEVICE)
    assert our_notes == notes
    for pair in zip(found, expected, strict=True):
        check(*pair)


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_attention_and_its_gradients():
    torch.manual_seed(0)
    module = Apply(lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True))
    x, found = torch.randn(3, 2, 150, 16), []
    for name in ("cpu", "cuda"):
        given = x.to(name, copy=True).requires_grad_()
        with bt.emulate(module, gpu="b200"):
            module(*given).square().sum().backward()
        found.append((given.grad.cpu(), bt.attention(*given, gpu="b200", inputs="fp8").cpu()))
    assert max(map(error, *found)) < 2e-3


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_the_commands(run, folder, tmp_path):
    compare = "compare", folder, "--gpu", "b200,ideal", "--recipes", "nvfp4,w4a16+gptq", "--tokens", 256, "--window", 64
    host, ours = (
        json.loads(run(*compare, "--json", "--no-store", "--device", name))["rows"] for name in ("cpu", "cuda")
    )
    assert [row["kl"] for row in ours] == pytest.approx([row["kl"] for row in host], rel=0.2)
    generate = "generate", folder, "--prompt", "The", "--recipe", "fp8", "--tokens", 3, "--json"
    host, ours = (json.loads(run(*generate, "--device", name))["reference"]["ids"] for name in ("cpu", "cuda"))
    assert ours == host
    plan = tmp_path / "plan.toml"
    run("plan", folder, "--gpu", "b200", "--bits", 6, "--tokens", 256, "--window", 64, "-o", plan, "--device", "cuda")
    assert "[[rules]]" in plan.read_text()


def test_nan_is_refused_where_a_format_has_none(downloads):
    with pytest.raises(bt.BittrueError, match="holds NaN"):
        bt.cast(sent([1.0, np.nan]), "e2m1")


def test_without_triton(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(device, "metadata", SimpleNamespace(version=missing, PackageNotFoundError=ImportError))
    monkeypatch.setattr(device, "obstacle", device.obstacle.__wrapped__)
    monkeypatch.setitem(sys.modules, "bittrue.kernels.triton.matmul", None)
    x = np.ones((2, 2), np.float16)
    check(bt.matmul(sent(x), sent(x), gpu="h100"), bt.matmul(x, x, gpu="h100"))
    with pytest.raises(bt.BittrueError, match=r"not installed; pip install triton"):
        bt.matmul(x, x, gpu="h100", backend="triton")
    with pytest.warns(bt.BittrueWarning, match="computed on the CPU"):
        assert not device.stays(SimpleNamespace(is_cuda=True, device=torch.device("cuda")))
