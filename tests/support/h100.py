"""Our own captures from an H100."""

import json

import ml_dtypes
import numpy as np

import bittrue as bt
from bittrue.testing import assert_same_bits
from tests.support.places import DATA


def load(name):
    with np.load(DATA / f"h100/{name}.npz") as file:

        def restored(x):
            return file[x["array"]].view(getattr(ml_dtypes, x["dtype"], x["dtype"])) if "array" in x else x

        index = json.loads(file["index"].tobytes(), object_hook=restored)
    assert index["version"] == 1
    return index["records"]


INSTRUCTIONS = {record["name"]: record for record in load("instructions")}


def operands(record):
    a = bt.sparsify(record["a"], pattern=record["pattern"]) if record["pattern"] else record["a"]
    return a, record["b"], record["c"]


def replay(name, backend):
    record = INSTRUCTIONS[name]
    d = bt.matmul(*operands(record), gpu="h100", backend=backend, **record["options"])
    assert_same_bits(d, record["d"], any_nan=d.dtype == np.float64)
