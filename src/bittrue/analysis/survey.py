"""What a survey probes: a function, an emulated GPU or the real one."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from bittrue.analysis.probe import BlackBox
from bittrue.base.errors import BittrueError
from bittrue.base.files import path_of
from bittrue.formats.schemes import Encoding, get_encoding
from bittrue.gemm.matmul import matmul
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.gpus import Gpu, find_gpu
from bittrue.quant.arrays import Array, restore

_USUAL = ("fp16", "bf16", "tf32", "e4m3", "e5m2")
_ON_CUDA = {"fp16": 70, "bf16": 80, "tf32": 80, "e4m3": 89, "e5m2": 89}  # the compute capability that each needs


def subject_of(
    function: BlackBox | str | None, chip: Gpu | None, inputs: list[Encoding] | None
) -> tuple[str, Gpu | None, dict[Encoding, BlackBox]]:
    """`function` if given, else the emulated `chip`, else the CUDA device: its name, its record and its products."""
    box_for: Callable[[Encoding], BlackBox]
    if function is not None:
        box = function if callable(function) else _imported(str(function))
        subject, usual = getattr(function, "__name__", str(function)), ["fp16"]
        box_for = lambda _: box  # noqa: E731
    elif chip:
        subject = f"emulated {chip}"
        usual = [name for name in _USUAL if lookup.supports(chip, lookup.get_pair(name))]
        box_for = lambda encoding: lambda a, b, c: matmul(a, b, c, gpu=chip, inputs=encoding)  # noqa: E731
    else:
        subject, sm, on_device = cuda_device()
        chip, usual = find_gpu(subject) or find_gpu(f"sm_{sm}"), [name for name in _USUAL if sm >= _ON_CUDA[name]]
        if missing := [encoding for encoding in inputs or [] if str(encoding) not in usual]:
            raise BittrueError(f"{missing[0]} cannot be probed on {subject}; choose from {', '.join(usual)}.")
        box_for = lambda _: on_device  # noqa: E731
    return subject, chip, {encoding: box_for(encoding) for encoding in inputs or map(get_encoding, usual)}


def cuda_device() -> tuple[str, int, BlackBox]:
    """Its name, its compute capability, and a @ b + c on it."""
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        raise BittrueError(
            "There is no CUDA GPU to probe. Give a function as FILE.py:NAME, or --gpu h100 to try it out."
        )
    try:
        from bittrue.kernels.triton.dot import dot
    except ImportError:
        raise BittrueError("Probing a GPU needs Triton; run `pip install triton`.") from None
    major, minor = torch.cuda.get_device_capability()
    return torch.cuda.get_device_name(), 10 * major + minor, lambda *x: dot(*(restore(m.copy(), "cpu") for m in x))


def _imported(spelt: str) -> BlackBox:
    home, _, name = spelt.rpartition(":")
    if not home:
        raise BittrueError(f"{spelt!r} names no function; write FILE.py:NAME or MODULE:NAME.")
    file = path_of(home) if home.lower().endswith(".py") else None
    try:
        sys.path.insert(0, str(file.resolve().parent if file else Path.cwd()))
        function = (runpy.run_path(str(file)) if file else vars(importlib.import_module(home))).get(name)
    except Exception as error:
        raise BittrueError(f"Cannot load {home}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise BittrueError(f"{home} has no function {name!r}; define {name}(a, b, c) there.")

    def guarded(a: Array, b: Array, c: Array) -> Array:
        try:
            return function(a, b, c)
        except Exception as error:
            shapes = f"NumPy arrays of shapes {a.shape}, {b.shape} and {c.shape}"
            raise BittrueError(f"{spelt} failed on {shapes}: {type(error).__name__}: {error}") from error

    return guarded
