"""The hardware checks the reference, and the kernels too."""

import json
import subprocess
import sys

import numpy as np
import pytest

import bittrue as bt


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_every_capture_is_reproduced(shared, backend):
    replay = [sys.executable, shared / "checks/replay.py", "--backend", backend]
    done = subprocess.run(replay, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_block_scaled_tcgen05_vectors(shared, backend):
    cases = [case for case in json.loads((shared / "captures/b200_tcgen05.json").read_text()) if "scale_a" in case]
    assert cases
    for case in cases:
        k = len(case["a"])
        scheme = bt.Scheme("e2m1", k // len(case["scale_a"]), scale=case["scale_type"])
        a, b = (bt.Quantized.from_codes(scheme, case[side], case[f"scale_{side}"]) for side in "ab")
        c = np.uint32(case["c"]).view(np.float32)
        d = bt.matmul(a, b, c, gpu="b200", instruction=f"tcgen05.k{k}", backend=backend)
        assert d.view(np.uint32) == case["d"], case
