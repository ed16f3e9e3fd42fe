"""What `bittrue probe` does: probe a function, an emulated GPU or the real one, and compare with the records."""

import importlib
import runpy
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from bittrue.analysis.probe import BlackBox, NoFit, gpus_with, probe
from bittrue.base.errors import BittrueError
from bittrue.formats.schemes import Encoding, get_encoding
from bittrue.gemm.matmul import matmul
from bittrue.hardware.arithmetic import lookup
from bittrue.hardware.arithmetic.datapath import Datapath
from bittrue.hardware.devices import real_gpu
from bittrue.hardware.gpus import Gpu, find_gpu
from bittrue.quant.arrays import Array, restore

VERSION = 1
_USUAL = ("fp16", "bf16", "tf32", "e4m3", "e5m2")
_ON_CUDA = {"fp16": 70, "bf16": 80, "tf32": 80, "e4m3": 89, "e5m2": 89}  # the compute capability that each needs


def survey(function: str | None, gpu: str | None, inputs: list[str] | None) -> dict[str, Any]:
    """Probes `function` if given, otherwise the emulated `gpu`, otherwise the CUDA device."""
    chip = None if gpu is None else real_gpu(gpu)
    box_for: Callable[[Encoding], BlackBox]
    if function:
        box, subject, usual = _imported(function), function, ["fp16"]
        box_for = lambda _: box  # noqa: E731
    elif chip:
        subject = f"emulated {chip}"
        usual = [name for name in _USUAL if lookup.supports(chip, lookup.get_pair(name))]
        box_for = lambda encoding: lambda a, b, c: matmul(a, b, c, gpu=chip, inputs=encoding)  # noqa: E731
    else:
        subject, sm, on_device = cuda_device()
        chip, usual = find_gpu(subject) or find_gpu(f"sm_{sm}"), [name for name in _USUAL if sm >= _ON_CUDA[name]]
        if missing := [name for name in inputs or [] if str(get_encoding(name)) not in usual]:
            raise BittrueError(f"{missing[0]} cannot be probed on {subject}; choose from {', '.join(usual)}.")
        box_for = lambda _: on_device  # noqa: E731
    encodings = [get_encoding(name) for name in inputs or usual]
    rows = [_row(box_for(encoding), encoding, chip) for encoding in encodings]
    return {"version": VERSION, "subject": subject, "gpu": chip and chip.name, "rows": rows}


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
    is_file = home.lower().endswith(".py")
    try:
        sys.path.insert(0, str(Path(home).resolve().parent if is_file else Path.cwd()))
        function = (runpy.run_path(home) if is_file else vars(importlib.import_module(home))).get(name)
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


def _row(box: BlackBox, encoding: Encoding, gpu: Gpu | None) -> dict[str, Any]:
    try:
        found = probe(box, encoding)
    except NoFit:
        return {"inputs": str(encoding), "datapath": None, "same_as": [], "matches": None if gpu is None else []}
    matches = (
        None
        if gpu is None
        else list(dict.fromkeys(family for _, family, dp in lookup.variants([gpu], found.inputs) if dp == found))
    )
    return {"inputs": str(encoding), "datapath": _plain(found), "same_as": gpus_with(found), "matches": matches}


def _plain(dp: Datapath) -> dict[str, Any]:
    values = {field.name: getattr(dp, field.name) for field in fields(dp) if field.init and field.name != "inputs"}
    return {name: value if isinstance(value, int | None) else str(value) for name, value in values.items()}
