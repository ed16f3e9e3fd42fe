"""Runs every matrix instruction of a Hopper GPU, and compares its bits with bittrue's.

    python scripts/capture_h100.py [--only 'wgmma.sp'] [--size 256] [-o instructions.npz]

Needs CuPy, and ptxas on the path. The exit status is 1 if any result differs. `-o` saves a corner of each of the GPU's
results, whether it agrees or not, as tests/test_h100.py reads it.
"""

import argparse
import hashlib
import io
import json
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from capture_h100_ptx import Form, run

import bittrue as bt
from bittrue.formats.elements import get_format
from bittrue.quant.arrays import as_codes
from bittrue.quant.casts import codes_of, natural

VERSION = 1
CORNER = 6  # rows and columns saved of each result
CHAINS = (1, 2, 9)  # instructions along K; the second is saved
FP8, INT8 = list(product(("e4m3", "e5m2"), repeat=2)), list(product(("int8", "uint8"), repeat=2))
# Input pairs, accumulators, and the k of a dense wgmma.
TYPES = [
    ([("fp16", "fp16")], ("fp32", "fp16"), 16),
    ([("bf16", "bf16")], ("fp32",), 16),
    ([("tf32", "tf32")], ("fp32",), 8),
    (FP8, ("fp32", "fp16"), 32),
    (INT8, ("int32",), 32),
]


def forms():
    for pairs, totals, k in TYPES:
        for pair, total in product(pairs, totals):
            shapes = [("wgmma", 64, 8, k, False), ("wgmma", 64, 8, 2 * k, True)]
            shapes += [("mma", 16, 8, k, False), ("mma", 16, 8, k // 2, False)]
            if pair not in FP8:
                shapes += [("mma", 16, 8, 2 * k, True), ("mma", 16, 8, k, True)]
                shapes += [("wmma", 16, 16, min(k, 16), False)] * (pair[0] == pair[1])
            shapes += [("mma", 8, 8, 16, False)] * (pair in INT8)
            for (*shape, sparse), satfinite in product(shapes, (False, True) if pair in INT8 else (False,)):
                yield Form(*shape, pair, total, sparse, satfinite)
    yield Form("mma", 8, 8, 4, ("fp16", "fp16"), "fp32")
    for shape in (("mma", 8, 8, 4), *(("mma", 16, 8, k) for k in (4, 8, 16)), ("wmma", 8, 8, 4), ("fma", 1, 1, 1)):
        yield Form(*shape, ("fp64", "fp64"), "fp64")
    yield Form("fma", 1, 1, 1, ("fp32", "fp32"), "fp32")


def more_cases(rng, pair, total, size, k):
    """What hard_inputs seldom reaches: the floor, a c far from the products, lone infinities, and the clamp."""
    shapes = (size, k), (size, k), (size, size)
    formats = [get_format(name) for name in (*pair, total)]

    def held(*values):
        return [natural(codes_of(x, fmt, overflow="saturate"), fmt) for x, fmt in zip(values, formats, strict=True)]

    def around(shape, centre, spread):
        return rng.standard_normal(shape) * 2.0 ** (centre + rng.integers(-spread, spread + 1, shape))

    if total == "int32":
        for reach in (1 << 12, 1 << 15, 1 << 18):
            a, b = (natural(rng.integers(0, 256, shapes[0], np.uint8), fmt) for fmt in formats[:2])
            below = rng.integers(0, reach, shapes[2])
            yield a, b, np.where(rng.random(shapes[2]) < 0.5, 2**31 - 1 - below, below - 2**31).astype(np.int32)
        return
    for above in (2, 6):
        centre = (formats[2].emin - formats[2].mantissa_bits + above) // 2
        yield held(*(around(shape, centre, 2) for shape in shapes[:2]), np.zeros(shapes[2]))
    yield held(*(around(shape, 0, spread) for shape, spread in zip(shapes, (4, 4, 24), strict=True)))
    plain = held(*(around(shape, 0, 0) for shape in shapes))
    for x in plain:
        lone = rng.random(x.shape) < 0.4 / k
        x[lone] = rng.choice([np.inf, -np.inf, np.inf, -np.inf, np.nan], lone.sum())
    yield plain


@cache
def operands(pair, total, size, k, sparse):
    """a [case, M, K], b [case, N, K] and c [case, M, N]."""
    rng = np.random.default_rng(k)
    cases = [(a, b.T, c) for _, a, b, c in bt.testing.hard_inputs(pair, size, size, k, accumulate=total, seed=k)]
    a, b, c = map(np.stack, zip(*cases, *more_cases(rng, pair, total, size, k), strict=True))
    if pair[0] == "tf32":  # The 13 bits that the instruction should ignore.
        for x in (a, b):
            as_codes(x)[...] |= rng.integers(0, 1 << 13, x.shape, np.uint32)
    return bt.sparsify(a, pattern="1:2" if pair[0] == "tf32" else "2:4", prune=True) if sparse else a, b, c


def on_gpu(form, a, b, c):
    stored, metadata = a if form.sparse else (a, None)
    return run(form, as_codes(stored), as_codes(b), as_codes(c), metadata).view(c.dtype)


def differing(ours, theirs):
    """bittrue does not model which NaN an FP64 instruction returns."""
    wrong = as_codes(ours) != as_codes(theirs)
    return int((wrong & ~(np.isnan(ours) & np.isnan(theirs)) if ours.dtype == np.float64 else wrong).sum())


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def save(path, records, **versions):
    """`records` hold JSON values and arrays. An array is stored as codes, once however many records hold it."""
    arrays = {}

    def reference(x):
        codes = np.ascontiguousarray(as_codes(x))
        key = hashlib.sha256(repr(codes.shape).encode() + codes.tobytes()).hexdigest()[:8]
        arrays[key] = codes
        return {"array": key, "dtype": x.dtype.name}

    device, driver = output_of(
        "nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"
    ).split(", ")
    index = {"version": VERSION, "device": device, "driver": driver, **versions, "records": records}
    text, buffer = json.dumps(index, default=reference), io.BytesIO()
    np.savez_compressed(buffer, index=np.frombuffer(text.encode(), np.uint8), **arrays)
    with path.open("xb") as file:
        file.write(buffer.getvalue())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="instructions whose name starts with this")
    parser.add_argument("--size", type=int, default=128, choices=(64, 128, 256, 512), help="M and N of each case")
    parser.add_argument("-o", "--output", type=Path, help="a new .npz file")
    args = parser.parse_args()
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists; remove it, or name another file")
    if not (chosen := [form for form in forms() if str(form).startswith(args.only)]):
        parser.error(f"no instruction starts with {args.only!r}; try wgmma, mma.sp or wmma")
    records = []
    for form in chosen:
        options = {"inputs": form.inputs, "accumulate": form.accumulate, "instruction": form.instruction}
        record = {"name": str(form), "options": options, "compared": 0, "differ": 0}
        for steps in CHAINS:
            a, b, c = operands(form.inputs, form.accumulate, args.size, steps * form.k, form.sparse)
            d = on_gpu(form, a, b, c)
            record["compared"] += d.size
            record["differ"] += differing(bt.matmul(a, b.swapaxes(1, 2), c, gpu="h100", **options), d)
            if steps == CHAINS[1]:
                record |= {"a": (a.to_dense() if form.sparse else a)[:, :CORNER], "b": b[:, :CORNER].swapaxes(1, 2)}
                record |= {"c": c[:, :CORNER, :CORNER], "d": d[:, :CORNER, :CORNER]}
                record["pattern"] = a.pattern if form.sparse else None
        print(f"{form!s:52} {record['compared']:>11,} compared {record['differ']:>9,} differ", flush=True)
        records.append(record)
    if args.output:
        save(args.output, records, ptxas=output_of("ptxas", "--version").splitlines()[-2])
    return int(any(record["differ"] for record in records))


if __name__ == "__main__":
    sys.exit(main())
