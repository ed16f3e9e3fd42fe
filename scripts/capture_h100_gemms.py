"""Runs cuBLAS's GEMMs through torch on a Hopper GPU, and finds the split_k at which bittrue gives their bits.

    python scripts/capture_h100_gemms.py [-o gemms.npz]

Operands repeat every 32 rows and columns, so that one corner of the product stands for all of it. `-o` saves a part of
that corner for the smaller K, whether it agrees or not, as tests/test_h100.py reads it.
"""

import argparse
import warnings
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
import torch
from capture_h100 import save

import bittrue as bt
from bittrue.formats.elements import get_format
from bittrue.quant.arrays import as_codes, dtype_of, restore, to_numpy

PERIOD, CORNER, SAVED_KS, SPLITS = 32, 4, (512, 4096), range(1, 65)
SHAPES = [(m, *nk) for m in (1, 16, 128, 1024, 4096) for nk in ((1536, 512), (128, 4096), (4096, 4096), (4096, 14336))]


def held(x, name):
    return x.astype(dtype_of(get_format(name)) if name != "tf32" else np.float32)


@cache
def operands(pair, k, style):
    """a [32, K] and b [32, K]. A narrow output would hide how a plain sum was rounded, so some styles cancel it."""
    rng = np.random.default_rng(k)
    a, b = rng.standard_normal((2, PERIOD, k)) * (30 if pair[0] == "int8" else 4)
    if style == "cancelling":  # The exact product is zero, and the result is all rounding error.
        order = rng.permutation(k)
        a, b = np.hstack([a[:, ::2], -a[:, ::2]])[:, order], np.hstack([b[:, ::2], b[:, ::2]])[:, order]
    elif style == "whole":  # Sums are exact and alike down a column, so a bias can cancel them.
        a, b = np.tile(rng.integers(-1, 2, k), (PERIOD, 1)), rng.integers(-1, 2, (PERIOD, k))
    return held(a, pair[0]), held(b, pair[1])


def repeated(x, rows):
    """On the GPU, with its rows repeated."""
    codes = restore(np.ascontiguousarray(x).view(f"i{x.itemsize}"), "cuda")
    return codes[torch.arange(rows, device=codes.device) % len(x)].view(getattr(torch, x.dtype.name))


def plain(shape, inputs, out):
    (m, n, k), pair = shape, (inputs, inputs)
    a, b = operands(pair, k, "cancelling" if out in ("bf16", "fp16") else "normal")
    left, right, options = repeated(a, m), repeated(b, n).T, {"inputs": inputs}
    torch.backends.cuda.matmul.allow_tf32 = inputs == "tf32"
    if inputs == "int8":
        d = torch._int_mm(left, right)
    else:
        d = torch.mm(left, right, out_dtype=torch.float32) if (inputs, out) == ("bf16", "fp32") else left @ right
    return {"call": "matmul", "kind": f"{inputs} {out}", "a": a, "b": b.T, "options": options}, d


def scaled(shape, scales, out, fast_accum, pair=("e4m3", "e4m3"), bias=False):
    m, n, k = shape
    a, b = operands(pair, k, "whole" if bias else "cancelling" if out == "bf16" else "normal")
    spread = np.random.default_rng(k).uniform(0.5, 2, (2, PERIOD, k // 128))
    near_one = (1 + spread * 2.0**-18) * np.array([1.37, 1 / 1.37])[:, None, None]  # as a product
    of_a, of_b = np.float32(near_one if bias else spread)
    of_a, of_b = {
        "tensor": (of_a[:1, :1], of_b[:1, :1]),
        "row": (of_a[:, :1], of_b[:, :1]),
        "1x128": (of_a, of_b),
        "128x128": (of_a, of_b[:1]),
    }[scales]
    rows = {"tensor": (1, 1), "128x128": (m, n // 128)}.get(scales, (m, n))
    scale_a, scale_b = repeated(of_a, rows[0]), repeated(of_b, rows[1]).T
    if scales.endswith("128"):  # the strides that cuBLASLt wants
        scale_a, scale_b = scale_a.T.contiguous().T, scale_b.contiguous() if scales == "1x128" else scale_b
    options, extra = {"out": out, "fast_accum": fast_accum}, {}
    record = {"call": "scaled_mm", "a": a, "b": b.T, "scale_a": of_a, "scale_b": of_b.T, "options": options}
    record["kind"] = " ".join((*pair, out, scales, *["fast"] * fast_accum, *["bias"] * bias))
    if bias:
        record["bias"] = held(-np.float32(b) @ np.float32(a[0]), out)
        extra["bias"] = repeated(record["bias"], n)
    if out == "e4m3":
        options["scale_result"] = 0.37
        extra["scale_result"] = torch.tensor(0.37, device=scale_a.device)
    extra |= {"out_dtype": getattr(torch, held(spread, out).dtype.name), "use_fast_accum": fast_accum}
    return record, torch._scaled_mm(repeated(a, m), repeated(b, n).T, scale_a, scale_b, **extra)


def calls():
    for shape in SHAPES:
        for inputs, out in (("bf16", "bf16"), ("fp16", "fp16"), ("bf16", "fp32"), ("tf32", "fp32"), ("int8", "int32")):
            if inputs != "int8" or shape[0] > 16:  # torch refuses fewer rows
                yield plain, shape, inputs, out
        for scales, out in product(("tensor", "row", "1x128", "128x128"), ("bf16", "fp32")):
            if not scales.endswith("128"):
                yield scaled, shape, scales, out, True
            if not scales.endswith("128") or shape[0] % 4 == 0:
                yield scaled, shape, scales, out, False
    for shape, fast in product(((128, 1536, 512), (4096, 1536, 512)), (False, True)):
        yield scaled, shape, "tensor", "e4m3", fast
        for scales, out in product(("tensor", "row"), ("bf16", "fp16")):
            yield scaled, shape, scales, out, fast, ("e4m3", "e4m3"), True
        for pair in (("e5m2", "e4m3"), ("e4m3", "e5m2")):
            yield scaled, shape, "tensor", "fp32", fast, pair


def corner(record, size):
    rows, columns = (slice(min(size, whole)) for whole in record["shape"][:2])
    cuts = {"a": rows, "scale_a": rows, "b": np.s_[:, columns], "scale_b": np.s_[:, columns], "bias": columns}
    return record | {name: record[name][cut] for name, cut in (cuts | {"d": (rows, columns)}).items() if name in record}


def emulated(record, split_k):
    a, b, options = record["a"], record["b"], record["options"] | {"gpu": "h100", "split_k": split_k}
    if record["call"] == "matmul":
        rounding = "nearest_even" if options["inputs"] == "tf32" else None
        return bt.matmul(a, b, input_rounding=rounding, **options).astype(record["d"].dtype)
    return bt.scaled_mm(a, b, record["scale_a"], record["scale_b"], bias=record.get("bias"), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, help="a new .npz file")
    args = parser.parse_args()
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists; remove it, or name another file")
    warnings.simplefilter("ignore", bt.BittrueWarning)
    records = []
    for function, shape, *rest in calls():
        try:
            record, d = function(shape, *rest)
        except (RuntimeError, ValueError) as error:
            print(shape, *rest, "refused:", str(error).splitlines()[0])
            continue
        codes = d.view(getattr(torch, f"int{8 * d.element_size()}"))
        down, across = (torch.arange(size, device=d.device) % PERIOD for size in d.shape)
        record |= {"shape": shape, "d": to_numpy(d[:PERIOD, :PERIOD].clone())}
        record["uniform"] = torch.equal(codes, codes[down][:, across])  # False if tiles differ in their order
        record = corner(record, PERIOD)
        fits = (s for s in SPLITS if np.array_equal(as_codes(emulated(record, s)), as_codes(record["d"])))
        found = next(fits, None) if record["uniform"] else None
        print(f"{shape!s:22}{record['kind']:36}", f"split_k={found}" if found else "no split_k fits", flush=True)
        if shape[2] in SAVED_KS:
            records.append(corner(record, CORNER))
    if args.output:
        save(args.output, records, torch=str(torch.__version__), cublas=version("nvidia-cublas"))


if __name__ == "__main__":
    main()
