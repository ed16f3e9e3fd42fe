"""Datapaths that the tests of each back end share."""

from dataclasses import replace

import pytest

import bittrue as bt
from bittrue.formats import elements as el
from bittrue.hardware.gpus import GPUS


def built_in_datapaths():
    found = {}
    for gpu in GPUS.values():
        for row in gpu.instructions:
            for k in row.shapes.values():
                terms = min(row.datapath.terms, k // row.datapath.interleave)
                for inputs in ((row.types[0],) * 2, (row.types[-1], row.types[len(row.types) // 2 - 1])):
                    dp = replace(row.datapath, inputs=inputs, terms=terms)
                    found.setdefault(dp, f"{gpu}-{row.family}-k{k}-{inputs[0]}-{inputs[1]}-{dp.accumulate}-{dp.scale}")
    found[replace(bt.datapath("b200", "int8"), saturate=True)] = "satfinite"
    return [pytest.param(dp, id=name) for dp, name in found.items()]


def random_datapath(rng):
    formats = ["fp16", "bf16", "tf32", "fp32", "e4m3", "e5m2", "e4m3fnuz", "e3m4", "e2m1"]
    accumulate = el.get_format(str(rng.choice(["fp32", "fp32", "fp32", "fp16", "bf16"])))
    return bt.Datapath(
        tuple(str(name) for name in rng.choice(formats, 2)),
        accumulate,
        terms=int(rng.choice([1, 2, 3, 4, 6, 7, 8, 16, 20, 32, 64])),
        align_bits=int(rng.integers(3, 34)),
        floor=None if rng.random() < 0.5 else int(rng.integers(-140, 0)),
        result_bits=None if rng.random() < 0.5 else int(rng.integers(2, accumulate.mantissa_bits)),
        rounding=str(rng.choice([*el.ROUNDINGS[:-1], "toward_zero", "toward_zero"])),
        scale="e8m0" if rng.random() < 0.2 else None,
        c_last=bool(rng.random() < 0.15),
        sparsity=str(rng.choice(["2:4", "4:8", "1:2"])) if rng.random() < 0.25 else None,
    )
