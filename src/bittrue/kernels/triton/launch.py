"""Where a kernel runs: on a GPU, or with TRITON_INTERPRET=1 in Triton's interpreter."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# Compiled code must say that a field of a record is a constant, before it passes it on. Interpreted code must not.
known = (lambda field: field) if INTERPRETED else tl.constexpr
# Left on, the compiler would join a multiply and an add, and so drop a rounding.
OPTIONS = {"enable_fp_fusion": False}


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor, whose device runs the kernel."""
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(arguments[0].device):
        kernel[(programs,)](*arguments, **options, **OPTIONS)


@cache
def processors(device: torch.device) -> tuple[int, int]:
    """The compute capability, such as 90, and the number of multiprocessors. The interpreter has neither."""
    if INTERPRETED:
        return 0, 0
    found = torch.cuda.get_device_properties(device)
    return 10 * found.major + found.minor, found.multi_processor_count


def obstacle(device: torch.device) -> str | None:
    if processors(device)[0] < 80:
        return "Triton needs a GPU of compute capability 8.0 or more"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # most often, there is no C compiler to build its launcher with
        return f"Triton cannot start ({error})"
    return None
