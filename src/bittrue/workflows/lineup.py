"""A float32 model, and the quantised runs that `compare` and `generate` set beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.base.text import is_toml_path, open_text
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import element_of
from bittrue.hardware.arithmetic.lookup import supports
from bittrue.hardware.devices import get_device
from bittrue.models.calibrating import Calibrator, Progress, working_bytes
from bittrue.models.emulate import Emulation
from bittrue.models.memory import Placement
from bittrue.models.sources import Source
from bittrue.nn.state.layer import ATTRIBUTE, Fixed
from bittrue.nn.state.paging import pager_of
from bittrue.plans.routes import route, usual_dtype
from bittrue.recipes.recipe import RECIPES, Recipe, Rule

_AUTOCAST: dict[Format, torch.dtype] = {el.BF16: torch.bfloat16, el.FP16: torch.float16}
_STORED = RECIPES["w8a16"]  # stands for a checkpoint's recipe until that is loaded; none takes more memory


class Candidate:
    """A recipe on a GPU."""

    model: Any
    emulation: Emulation

    def __init__(self, recipe: Recipe | str, gpu: str, dtype: Format | None) -> None:
        """With a name in place of a recipe, it is the quantised checkpoint of that name, as it is stored."""
        self.chip = chip = get_device(gpu)
        self.recipe, self.name = (_STORED, recipe) if isinstance(recipe, str) else (recipe, recipe.name)
        self.stored, self.gpu = isinstance(recipe, str), gpu
        self.warnings: list[str] = []  # that its calibration gave
        self.gpu_name = Path(gpu).stem if is_toml_path(gpu) else gpu
        self.dtype = dtype or self.recipe.dtype or usual_dtype(chip)
        if not (dtype or chip is None or supports(chip, (self.dtype, self.dtype))):
            self.dtype = usual_dtype(chip)
        routes = [route(rule, chip, self.dtype, fallback=True) for rule in (*self.recipe.rules, Rule())]
        # Roughly, for its copy of the weights, and for the codes that calibration chose.
        copies = 1 + any(rule.methods for rule in self.recipe.rules)
        self.bytes_per_parameter = copies * max(element_of(way.stored[1]).bits for way in routes[:-1]) / 8 + 0.5

    def __str__(self) -> str:
        return f"{self.name} on {self.gpu_name}"

    @property
    def identity(self) -> list[str]:
        """All of it that bears on its results: what its files say, and not what the recipe is called."""
        described = [str(self.chip), repr(self.dtype), "" if self.stored else repr(replace(self.recipe, name=""))]
        if is_toml_path(self.gpu):
            with open_text(Path(self.gpu)) as file:
                described.append(file.read())
        return described

    @property
    def notes(self) -> list[str]:
        return self.emulation.run.notes + self.emulation.caveats()

    def attach(self, model: Any, fixed: Fixed | None) -> None:
        self.model, self.recipe = model, fixed.recipe if fixed else self.recipe
        self.warnings = fixed.warnings if fixed else []
        self.emulation = Emulation(model, self.recipe, self.gpu, self.dtype, fallback=True, fixed=fixed)

    @contextmanager
    def running(self) -> Iterator[Any]:
        narrow = _AUTOCAST.get(self.dtype)
        if pager := pager_of(self.model):  # A block's quantised weights go when the block does.
            pager.on_release = self.emulation.products.forget_weights
        with self.emulation.active(), torch.autocast(self.model.device.type, narrow, enabled=narrow is not None):
            yield self.model
        if self.emulation.run.unused_rules and not self.stored:  # A checkpoint may hold layers that text never runs.
            raise BittrueError(self.emulation.unused_rules()[0])


def candidates_for(source: Source, recipes: list[Recipe], gpus: list[str], dtype: Format | None) -> list[Candidate]:
    entries: list[Recipe | str] = [Path(source.name).name, *recipes] if source.dialect else [*recipes]
    return [Candidate(recipe, gpu, dtype) for gpu in gpus for recipe in entries]


class Lineup:
    original: Any  # the reference, once it is loaded

    def __init__(self, source: Source, candidates: list[Candidate], reference: Source | None) -> None:
        """A quantised checkpoint runs as it is stored, and any recipes then apply to its reference."""
        self.source, self.candidates, self.reference = source, candidates, reference or source
        self._plain = self.reference if source.dialect else source  # which the recipes apply to
        self._device, self._streamed = "cpu", False
        self._loaded: dict[Source, Any] = {}
        if self.reference.dialect and not all(candidate.stored for candidate in candidates):
            raise BittrueError(
                f"{source.name} is quantised already, and runs as it is stored. Leave the recipe out, or give "
                "the original with --reference to apply it to."
            )
        if reference is None:
            return
        sizes = {len(each.skeleton.get_input_embeddings().weight) for each in (source, reference)}
        ours, theirs = (each.tokenizer.get_vocab().items() for each in (source, reference))
        if len(sizes) > 1 or not (ours <= theirs or theirs <= ours):
            raise BittrueError(
                f"{source.name} and {reference.name} have different vocabularies; give --reference the original."
            )

    def about_reference(self) -> dict[str, Any]:
        return {"model": self.reference.name, "dequantized": self.reference.dialect is not None}

    def prepare(self, calibration: Path, window: int, placement: Placement) -> Calibrator:
        """Refuse a bad text, or a model that is too large, before any weight is fetched."""
        calibrator = Calibrator(self._plain, calibration, (each.recipe for each in self.candidates))
        sources = list(dict.fromkeys((self.source, self.reference)))
        copies = [each.bytes_per_parameter for each in self.candidates]
        working = max(working_bytes(each.recipe) for each in self.candidates)
        self._streamed = placement.streams(sources, window, sum(copies), max(copies) + working)
        self._device = placement.device
        return calibrator

    def attach(self, candidates: list[Candidate], calibrator: Calibrator, progress: Progress) -> None:
        """Load the reference, and whatever these candidates need."""
        self.original = self._model(self.reference)
        for candidate in candidates:
            if candidate.stored:
                candidate.attach(self._model(self.source), getattr(self._model(self.source), ATTRIBUTE))
            else:
                model = self._model(self._plain)
                candidate.attach(model, calibrator.for_emulation(model, candidate.recipe, progress))

    def _model(self, source: Source) -> Any:
        if source not in self._loaded:
            self._loaded[source] = source.load(self._device, self._streamed)
        return self._loaded[source]
