"""Calibration on a text file, the same for every command, so that all of them get the same weights."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.calibration.driver import Findings, Progress, calibrate
from bittrue.models.sources import Source
from bittrue.plans.plan import Plan
from bittrue.tasks.task import Batch, Data, Task, on_device, plain

TOKENS, WINDOW = 4096, 512


def ids_of(batch: Batch) -> list[int]:
    found: list[int] = batch["input_ids"].flatten().tolist()
    return found


def calibration_batches(source: Source, path: Path, task: Task, window: int | None = None) -> list[Batch]:
    window = window or min(WINDOW, source.longest_window or WINDOW)
    found = list(task.batches(Data(path, TOKENS, window), source.tokenizer))
    if len(ids := [token for batch in found for token in ids_of(batch)]) < min(window, WINDOW):
        raise BittrueError(f"{path} is too short; give --calibration {min(window, WINDOW)} tokens or more.")
    source.check_ids(ids)
    return found


def working_bytes(plan: Plan) -> int:
    """Roughly, for each parameter of the block that is being calibrated: its inputs, a Hessian, and scaled copies."""
    return 16 if plan.methods else 0


class Calibrator:
    """Reads the text at once, so that a bad one is refused before the model is loaded."""

    def __init__(self, source: Source, path: Path, plans: Iterable[Plan], task: Task) -> None:
        # MKL picks its own number of threads until one is set, and every command must get the same codes.
        torch.set_num_threads(torch.get_num_threads())
        self.batches = calibration_batches(source, path, task) if any(plan.uses_data for plan in plans) else []
        self._done: dict[object, Findings] = {}

    def identity(self, plan: Plan) -> list[Any]:
        """The data that this plan's results depend on."""
        return list(map(plain, self.batches)) if plan.uses_data else []

    def findings(self, model: Any, plan: Plan, progress: Progress) -> Findings:
        """Weights that are rounded to nearest need no data, so such plans share one pass for their static scales."""
        key = replace(plan.recipe, name="") if plan.methods else bool(plan.kv_cache)
        if plan.uses_data and key not in self._done:
            self._done[key] = calibrate(model, plan, [on_device(each, model.device) for each in self.batches], progress)
        return self._done[key] if plan.uses_data else Findings()
