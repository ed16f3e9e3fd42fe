"""gpu="ideal": the operands' values, multiplied in the host's float32."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.gemm import operands
from bittrue.gemm.operands import Side
from bittrue.hardware.lookup import Pair
from bittrue.kernels.resident import plain_product
from bittrue.quant.casts import floats


def ideal(a: Side, b: Side, c: NDArray[Any] | None, pair: Pair | None, rounding: str | None) -> NDArray[Any]:
    if home := operands.home_of(a, b):
        return _on_gpu(a, b, c, pair, rounding, home)
    with np.errstate(all="ignore"):
        x, y = (
            operands.ideal_values(side, encoding, rounding).astype(np.float32, copy=False)
            for side, encoding in zip((a, b), pair or (None, None), strict=True)
        )
        y = y.swapaxes(-1, -2)
        # Where torch is loaded its threads are awake, and NumPy's BLAS would fight them for the cores.
        if "torch" in sys.modules and all(v.flags.writeable and min(v.strides) >= 0 for v in (x, y)):
            torch = sys.modules["torch"]
            with torch.autocast("cpu", enabled=False):
                d: NDArray[Any] = torch.matmul(torch.from_numpy(x), torch.from_numpy(y)).numpy()
        else:
            d = np.matmul(x, y)
        return d if c is None else d + floats(c).astype(np.float32)


def _on_gpu(a: Side, b: Side, c: Any, pair: Pair | None, rounding: str | None, device: Any) -> NDArray[Any]:
    x, y = map(operands.ideal_values, (a, b), pair or (None, None), (rounding, rounding))
    d: NDArray[Any] = plain_product(x.astype(np.float32, copy=False), y.astype(np.float32, copy=False), device)
    return d if c is None else d + floats(c).astype(np.float32)
