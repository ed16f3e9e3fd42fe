"""What a user can see of bittrue. `record.py` notes it at a release, and the tests look again with today's code."""

import dataclasses
import hashlib
import inspect
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import typer

import bittrue as bt

_QUICK = "--tokens 48 --window 24 --calibration text.txt"
# Each runs in a copy of a release's folder. Its JSON is kept under its name.
COMMANDS = {
    "compare": f"compare model --gpu b200,gpus/datapaths.toml --recipes fp8,calibrated.toml {_QUICK} --no-store",
    "compare_export": "compare exports/nvfp4 --reference model --gpu b200 --tokens 48 --window 24 --no-store",
    "plan": f"plan model --gpu b200 --bits 7 {_QUICK} --no-store -o planned.toml",
    "export": "export model --recipe mxfp4 -o exported",
    "generate": "generate model --recipe recipes/layers.toml --prompt Once --tokens 2",
    "explain_number": "explain 0.1",
    "explain_product": "explain --a 1,2^-12 --b 3,2^-12 --c 1 --gpu h100 --formats fp16",
    "explain_tensors": "explain model/model.safetensors --tensor up_proj --schemes nvfp4,recipes/formats.toml",
    "probe": "probe --gpu a100 --inputs fp16",
    "gpus": "gpus",
    "formats": "formats",
    "cost_gemm": "cost gemm 256 512 1024 --gpu gpus/chip.toml --recipe fp8",
    "cost_attention": "cost attention --gpu h100 --q-len 512",
    "cost_collective": "cost collective all_reduce 1048576 --gpu h100 --gpus 4",
    "cost_serve": "cost serve model --gpu h100 --recipe fp8 --concurrency 8",
    "cost_frontier": "cost serve model --gpu h100 --recipe fp8 --gpus 1",
    "cost_train": "cost train model --gpu h100 --batch 4 --seq-len 128",
    "cost_energy": "cost energy e4m3 --gpu h100",
    "cost_energy_survey": "cost energy",
    "cost_gpus": "cost gpus",
    "cost_chip": "cost gpus gpus/chip.toml",
}
_RECIPES = (
    "fp32 tf32 fp16 bf16 fp8 fp8_row fp8_block mxfp8 mxfp6 mxfp4 nvfp4 int8 nf4 w8a16 w4a16 nvfp4a16 mxfp4a16 "
    "te_fp8_delayed te_fp8_current te_fp8_block te_mxfp8 te_nvfp4 fp8+2:4 nvfp4+four_over_six"
)
_LAYERS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}
# The documented attributes of what is returned, and never built by a user.
_FORMAT = "name bits max smallest"
_RUN = "emulated native escaped unused_rules notes evidence health widened state_dict load_state_dict"
_QUANTIZED = "codes scales global_scale dequantize nbytes scheme shape axis T"
_SPARSE = "values metadata nbytes cutlass_metadata to_dense pattern shape T"


def printed(command: str, folder: Path) -> Any:
    from bittrue import cli

    out = io.StringIO()
    with chdir(folder), redirect_stdout(out), mock.patch.object(sys, "argv", ["bittrue", *command.split(), "--json"]):
        try:
            cli.main()
        except SystemExit as stop:
            if stop.code:
                raise AssertionError(f"`bittrue {command}` ended with status {stop.code}") from stop
    return json.loads(out.getvalue())


def functions() -> dict[str, list[str]]:
    """The parameters of each function and class, as Python spells them. A default that is a record is `...`."""
    found = {"bt.Quantized.from_codes": bt.Quantized.from_codes}
    for prefix, place in {"bt": bt, "bt.cost": bt.cost, "bt.testing": bt.testing, "bt.wmma": bt.wmma}.items():
        found |= {f"{prefix}.{name}": getattr(place, name) for name in getattr(place, "__all__", dir(place))}
    given = (bt.BittrueError, bt.BittrueWarning, bt.Quantized, bt.Sparse, bt.wmma.Fragment)
    return {name: [] if each in given else [*_parameters(each)] for name, each in found.items() if callable(each)}


def _parameters(function: Callable[..., Any]) -> Iterator[str]:
    for each in inspect.signature(function).parameters.values():
        default = repr(each.default) if isinstance(each.default, str | int | float | None) else "..."
        stars = {each.KEYWORD_ONLY: "*, ", each.VAR_KEYWORD: "**", each.VAR_POSITIONAL: "*"}.get(each.kind, "")
        yield stars + each.name + ("" if each.default is each.empty else f"={default}")


def attributes(folder: Path) -> dict[str, list[str]]:
    """Of the records and results that the functions return."""
    with bt.emulate(model := _layers(), "te_fp8_current", gpu="h100", health=1) as run:
        model(_numbers(32, 64)).sum().backward()
    formats = bt.FloatFormat(4, 3), bt.IntFormat(4), bt.LogFormat(4), bt.Codebook((0, 1))
    documented = [*((fmt, _FORMAT) for fmt in formats), (bt.datapath("h100", "fp16"), "evidence source")]
    documented += [(bt.quantize([[1.0]], "fp8"), _QUANTIZED), (bt.sparsify(np.zeros((16, 64), np.float16)), _SPARSE)]
    found = {type(each).__name__: [n for n in listed.split() if hasattr(each, n)] for each, listed in documented}
    found["Run"] = [name for name in _RUN.split() if hasattr(run, name)]
    job, sizes = {"model": str(folder / "model"), "gpu": "h100", "recipe": "fp8"}, {"input_len": 64, "output_len": 8}
    results = {
        "run.health": run.health[0],
        "cost.gemm": bt.cost.gemm(64, 64, 64, gpu="h100", recipe="fp8"),
        "cost.attention": bt.cost.attention(gpu="h100", batch=1, q_len=8, past_len=0, heads=2, kv_heads=2, head_dim=64),
        "cost.collective": bt.cost.collective("all_reduce", 1024, gpu="h100", gpus=2),
        "cost.serve": bt.cost.serve(**job, **sizes, concurrency=2),
        "cost.frontier": bt.cost.frontier(**job, **sizes, gpus=1),
        "cost.train": bt.cost.train(**job, seq_len=64, batch=2),
        "cost.mac": bt.cost.mac("e4m3"),
        "cost.dataflows": bt.cost.dataflows(64, 64, 64, inputs="e4m3"),
    }
    return found | {name: _public(result) for name, result in results.items()}


def _public(result: Any) -> list[str]:
    """Fields and properties; of a list, its first entry's; of a dict, its keys."""
    if isinstance(result, dict):
        return [f"[{key!r}]" for key in result]
    if isinstance(result, list) or type(result) is tuple:
        return [f"[0].{name}" for name in _public(result[0])]
    assert dataclasses.is_dataclass(result) or isinstance(result, tuple)
    return [name for name in dir(result) if name[0] != "_" and not callable(getattr(result, name))]


def commands() -> dict[str, list[str]]:
    """Each command's arguments and flags. Those in brackets may be left out."""
    from bittrue import cli

    def walk(name: str, command: Any) -> Iterator[tuple[str, list[str]]]:
        words = []
        for index, each in enumerate(each for each in command.params if each.param_type_name == "argument"):
            words += [f"argument {index}" if each.required else f"[argument {index}]"]
        for each in (each for each in command.params if each.param_type_name == "option"):
            flags = [flag if each.is_flag else f"{flag} VALUE" for flag in (*each.opts, *each.secondary_opts)]
            words += flags if each.required else [f"[{flag}]" for flag in flags]
        yield name, words
        for inner, each in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {inner}", each)

    return dict(walk("bittrue", typer.main.get_command(cli.app)))


def _numbers(rows: int, columns: int, seed: int = 0) -> torch.Tensor:
    """The same with every library and on every machine, over a few binades."""
    raw = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(2 * rows * columns), "<i2").reshape(rows, columns)
    return torch.from_numpy((raw / 2.0 ** (13 + raw % 4)).astype(np.float32))


def _digest(*tensors: torch.Tensor) -> str:
    values = (x.detach().float().contiguous().numpy().astype("<f4").tobytes() for x in tensors)
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]


class _Layers(torch.nn.ModuleDict):
    """A block's linear layers side by side, with no arithmetic of the host's between them."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for part in self.values() for layer in part.values()], -1)


def _layers() -> _Layers:
    linear = partial(torch.nn.Linear, 64, 32, bias=False)
    model = _Layers({part: torch.nn.ModuleDict({name: linear() for name in each}) for part, each in _LAYERS.items()})
    for seed, weight in enumerate(model.parameters(), 1):
        weight.data = _numbers(32, 64, seed)
    return model


def _forward(recipe: Path | str, gpu: Path | str = "b200") -> str:
    with torch.no_grad(), bt.emulate(model := _layers(), recipe, gpu=gpu):
        return _digest(model(_numbers(32, 64)))


def trained(folder: Path, state: dict[str, Any] | None) -> tuple[str, dict[str, Any]]:
    """Two steps from that state: the bits of the outputs and the weights' gradients, and the state after them."""
    model, seen = _layers(), []
    with bt.emulate(model, folder / "recipes/training.toml", gpu="b200", seed=0 if state else 5) as run:
        if state:
            run.load_state_dict(state)
        for step in range(2):
            model.zero_grad()
            y = model(_numbers(32, 64, step) * (1 if state else 3))
            y.backward(_numbers(*y.shape, 9).to(y.dtype))
            seen += [y, *(weight.grad for weight in model.parameters())]
        return _digest(*seen), run.state_dict()


def _exported(path: Path) -> str:
    """The weights, and what each linear layer of the blocks makes of a fixed input."""
    model, seen = bt.load(path), []
    for layer in (each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)):
        layer.register_forward_pre_hook(lambda layer, _: _numbers(8, layer.in_features)[None] / 4)
        layer.register_forward_hook(lambda _, __, y: seen.append(y))
    with torch.no_grad(), bt.emulate(model, gpu="b200"):
        model(torch.arange(8)[None])
    return _digest(*(weight for _, weight in sorted(model.named_parameters())), *seen)


def _product(gpu: Path, inputs: Any) -> str:
    return _digest(bt.matmul(_numbers(8, 256), _numbers(256, 8, 1), gpu=gpu, inputs=inputs))


def _chip(folder: Path) -> Any:
    chip = printed(COMMANDS["cost_chip"], folder)["rows"][0]
    return [chip["memory_gib"], chip["memory_gbps"], chip["sms"], chip["tflops"]["fp4"]]


def meanings(folder: Path) -> dict[str, Callable[[], Any]]:
    """What each stored file, and each recipe's name, comes to. None of it depends on the host."""
    gpu, state = folder / "gpus/datapaths.toml", folder / "state.json"
    own = {
        "e4m3": "e4m3",
        "e4m3 by e5m2": ("e4m3", "e5m2"),
        "fp7": bt.FloatFormat(3, 3),
        "lns8": "lns8",
        "base": "bf16",
    }
    return {
        **{f"recipe {name}": partial(_forward, name) for name in _RECIPES.split()},
        **{f"recipes/{path.name}": partial(_forward, path) for path in sorted(folder.glob("recipes/*"))},
        **{f"gpus/datapaths.toml, {name}": partial(_product, gpu, inputs) for name, inputs in own.items()},
        "gpus/datapaths.toml, promotion": partial(_forward, "fp8", gpu),
        "gpus/chip.toml": partial(_chip, folder),
        "state.json": lambda: trained(folder, json.loads(state.read_text()))[0],
        **{f"exports/{path.name}": partial(_exported, path) for path in sorted(folder.glob("exports/*"))},
    }
