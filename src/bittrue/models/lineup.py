"""A float32 model, and the quantised runs that `compare` and `generate` set beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bittrue.errors import BittrueError
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import element_of
from bittrue.hardware.devices import get_device
from bittrue.hardware.lookup import supports
from bittrue.models.calibrating import Calibrator, Progress
from bittrue.models.loading import Source, free_memory
from bittrue.models.metrics import Tally
from bittrue.nn.emulate import Emulation
from bittrue.nn.fixed import ATTRIBUTE, Fixed
from bittrue.nn.routes import route, usual_dtype
from bittrue.recipes.recipe import RECIPES, Recipe, Rule
from bittrue.textfiles import is_toml_path

_AUTOCAST: dict[Format, torch.dtype] = {el.BF16: torch.bfloat16, el.FP16: torch.float16}
_STORED = RECIPES["w8a16"]  # stands for a checkpoint's recipe until that is loaded; none takes more memory


class Candidate:
    """A recipe on a GPU."""

    model: Any
    emulation: Emulation

    def __init__(self, recipe: Recipe | None, gpu: str, dtype: Format | None) -> None:
        """With no recipe, it is a quantised checkpoint as it is stored."""
        chip = get_device(gpu)
        self.recipe, self.stored, self.gpu, self.tally = recipe or _STORED, recipe is None, gpu, Tally()
        self.gpu_name = Path(gpu).stem if is_toml_path(gpu) else gpu
        self.dtype = dtype or self.recipe.dtype or usual_dtype(chip)
        if not (dtype or chip is None or supports(chip, (self.dtype, self.dtype))):
            self.dtype = usual_dtype(chip)
        routes = [route(rule, chip, self.dtype, fallback=True) for rule in (*self.recipe.rules, Rule())]
        # Roughly, for its copy of the weights.
        self.bytes_per_parameter = max(element_of(way.stored[1]).bits for way in routes[:-1]) / 8 + 0.5

    def __str__(self) -> str:
        return f"{self.recipe.name} on {self.gpu_name}"

    @property
    def notes(self) -> list[str]:
        return self.emulation.run.notes + self.emulation.caveats()

    def attach(self, model: Any, fixed: Fixed | None) -> None:
        self.model, self.recipe = model, fixed.recipe if fixed else self.recipe
        self.emulation = Emulation(model, self.recipe, self.gpu, self.dtype, fallback=True, fixed=fixed)

    @contextmanager
    def running(self) -> Iterator[Any]:
        narrow = _AUTOCAST.get(self.dtype)
        with self.emulation.active(), torch.autocast("cpu", narrow, enabled=narrow is not None):
            yield self.model
        if self.emulation.run.unused_rules and not self.stored:  # A checkpoint may hold layers that text never runs.
            raise BittrueError(self.emulation.unused_rules()[0])


def candidates_for(source: Source, recipes: list[Recipe], gpus: list[str], dtype: Format | None) -> list[Candidate]:
    entries = [None, *recipes] if source.dialect else [*recipes]
    return [Candidate(recipe, gpu, dtype) for gpu in gpus for recipe in entries]


class Lineup:
    original: Any  # the reference, once it is loaded

    def __init__(self, source: Source, candidates: list[Candidate], reference: Source | None) -> None:
        """A quantised checkpoint runs as it is stored, and any recipes then apply to its reference."""
        self.source, self.candidates, self.reference = source, candidates, reference or source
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

    def load(self, calibration: Path, window: int, progress: Progress) -> None:
        plain = self.reference if self.source.dialect else self.source
        calibrator = Calibrator(plain, calibration, (each.recipe for each in self.candidates))
        models = dict.fromkeys((self.source, self.reference))
        check_memory(self.source, 4 * len(models) + sum(each.bytes_per_parameter for each in self.candidates), window)
        loaded = {source: source.load() for source in models}
        self.original = loaded[self.reference]
        for candidate in self.candidates:
            if candidate.stored:
                candidate.attach(loaded[self.source], getattr(loaded[self.source], ATTRIBUTE))
            else:
                candidate.attach(loaded[plain], calibrator.for_emulation(loaded[plain], candidate.recipe, progress))


def check_memory(source: Source, bytes_per_parameter: float, window: int) -> None:
    config = source.config.get_text_config()
    working = (
        4 * window * (3 * getattr(config, "vocab_size", 0) + 3 * window * getattr(config, "num_attention_heads", 0))
    )
    needed = source.parameters * bytes_per_parameter + working
    if needed > (free := free_memory()):
        raise BittrueError(
            f"{source.name} will not fit in memory: its {source.parameters / 1e9:.3g} billion parameters need about "
            f"{needed / 1e9:.0f} GB for this, and {free / 1e9:.0f} GB is free. "
            "Choose a smaller model; or, to compare, take fewer recipes at a time or lower --window."
        )
