"""`quantize_model`: resolve a plan, calibrate it, and hold the result."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError, warn
from bittrue.base.files import PathLike, path_of
from bittrue.calibration.driver import Findings, Progress, calibrate, silent
from bittrue.checkpoints.origin import Origin
from bittrue.checkpoints.snapshot import innermost
from bittrue.formats.elements import Format
from bittrue.hardware.devices import GpuLike
from bittrue.models.calibrating import WINDOW, Calibrator, working_bytes
from bittrue.models.copies import twin_of, unwrapped
from bittrue.models.hub import Hub
from bittrue.models.memory import Placement
from bittrue.models.quantized_model import QuantizedModel
from bittrue.models.sources import Live, is_causal, name_of
from bittrue.nn.intercept.lending import check_loaded, owner_of
from bittrue.nn.state.codes import guard
from bittrue.nn.state.layer import states_of
from bittrue.plans.plan import Plan, resolve
from bittrue.plans.structure.walk import walk
from bittrue.plans.units import hardware
from bittrue.recipes.files import RecipeLike, get_recipe
from bittrue.recipes.recipe import wide_format
from bittrue.tasks.causal import CausalLM
from bittrue.tasks.data.text import CALIBRATION, check_readable


def quantize_model(
    model: torch.nn.Module | PathLike,
    recipe: RecipeLike,
    *,
    gpu: GpuLike,
    calibration: Iterable[Any] | PathLike | None = None,
    tokenizer: Any = None,
    dtype: Format | str | None = None,
    fallback: bool = False,
    stream: bool | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> QuantizedModel:
    """A quantised copy of a module, or of the causal language model with that hub name or folder.

    `calibration` is batches of inputs, or a text file. With none, a model that has a tokenizer takes the built-in
    text, and any other has live scales. `dtype` and `fallback` are as in `emulate`, and the rest as in `compare`.

    >>> qm = quantize_model(torch.nn.Linear(64, 8), "nvfp4+gptq", gpu="b200", calibration=[torch.randn(256, 64)])
    >>> qm.plan.layers[""].methods, qm.plan.layers[""].static
    (('gptq',), True)
    """
    chosen, chip, wide = get_recipe(recipe), hardware(gpu), None if dtype is None else wide_format(dtype)
    text = path_of(calibration) if isinstance(calibration, str | os.PathLike) else None
    if text:
        check_readable(text)
    source: Hub | Live | None = None
    if isinstance(model, str | os.PathLike):
        source = Hub.plain(model, trust_remote_code, tokenizer)
        structure, reads_text = CausalLM().scope(source.structure), source.has_tokenizer
    else:
        check_loaded(model := unwrapped(model), "quantize_model")
        if owner_of(model, lent_too=False):
            raise BittrueError(f"{name_of(model)} is quantised already; give the model that it was made from.")
        if stream:
            raise BittrueError("A live model is in memory already, and cannot be streamed; give its folder.")
        structure = CausalLM().scope(walk(model)) if is_causal(innermost(model)) else walk(model)
        reads_text = tokenizer is not None
        source = Live(model, tokenizer) if text or (reads_text and calibration is None) else None
    text = text or (CALIBRATION if reads_text and calibration is None else None)
    plan = resolve(chosen, structure, chip, fallback, dtype=wide, calibrated=bool(text) or calibration is not None)
    check_has_data(plan)
    for message in plan.idle_rules().values():
        warn(message)
    if isinstance(source, Hub):
        return guarded(from_files(source, plan, text or calibration, stream, progress or silent))
    assert isinstance(model, torch.nn.Module)
    own, report = twin_of(model), progress or silent
    if text and source:
        found = Calibrator(source, text, [plan], CausalLM()).findings(own, plan, report)
    else:
        found = Findings() if calibration is None else calibrate(own, plan, calibration, report)
    return guarded(_held(own, plan, found, Origin(name_of(innermost(model)), tokenizer)))


def from_files(source: Hub, plan: Plan, data: Any, stream: bool | None, progress: Progress) -> QuantizedModel:
    """`data` is a text file, batches, or None. All that can be refused is, before any weight is loaded."""
    calibrator = Calibrator(source, data, [plan], CausalLM()) if isinstance(data, Path) else None
    origin = source.origin()
    model = source.load(streamed=Placement(stream=stream).streams([source], WINDOW, 1, 1 + working_bytes(plan)))
    if calibrator:
        return _held(model, plan, calibrator.findings(model, plan, progress), origin)
    return _held(model, plan, Findings() if data is None else calibrate(model, plan, data, progress), origin)


def _held(model: torch.nn.Module, plan: Plan, found: Findings, origin: Origin) -> QuantizedModel:
    plan, messages = found.settled(plan)
    for message in messages:
        warn(message)
    return QuantizedModel(model, plan, found.states, origin)


def guarded(quantized: QuantizedModel) -> QuantizedModel:
    """For the user, who may change it. Weights with fixed codes cannot learn, so they ask for no gradient."""
    guard(quantized.model)
    for _, module, state in states_of(quantized.model):
        for key in (key for key, held in state.weights.items() if held.codes is not None):
            module.get_parameter(key).requires_grad_(False)
    return quantized


def check_has_data(plan: Plan) -> None:
    if plan.needs_data and not plan.calibrated:
        raise BittrueError(
            f"{plan.name} needs data for {' and '.join(plan.needs_data)}; give calibration=[batch, ...]."
        )
