"""From a quantised checkpoint to a float32 model that carries the stored codes and scales."""

import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.base.text import located
from bittrue.checkpoints import shards as files
from bittrue.checkpoints.dialects.known import FP8, Dialect, GptOss
from bittrue.checkpoints.layers import Layer, layers_of, pieces_of
from bittrue.checkpoints.matrices import Parts, Stored, amax_behind
from bittrue.checkpoints.shards import Unread
from bittrue.formats import elements as el
from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.state import layer as fixed
from bittrue.nn.state.paging import Shelf, pager_of
from bittrue.quant.quantized import Quantized
from bittrue.quant.variants import Affine, stacked
from bittrue.recipes.recipe import Recipe, Rule

_CACHE_SCALE = re.compile(r"(.*?)(?:\.[kv]_proj)?\.([kv])_scale")


@contextmanager
def understood(place: str) -> Iterator[None]:
    """A setting or a tensor of the wrong kind becomes a refusal that says where it is."""
    with located(place):
        try:
            yield
        except BittrueError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
            raise BittrueError(f"it is malformed ({type(error).__name__}: {error}); fetch it again.") from error


def read(folder: Path, name: str, dialect: Dialect, build: Callable[[dict[str, Unread]], Any], streamed: bool) -> Any:
    """`build` makes the model from its tensors, and refuses any scale tensor that is left among them."""
    tensors, record = files.read_tensors(folder), files.read_record(folder)
    stored: MutableMapping[str, Stored] = Shelf() if streamed else {}
    for parts in dialect.parts(tensors):
        module = parts.prefix.removesuffix(".")
        with understood(f"{name}, at {module}"):
            if found := dialect.read(parts, record.get("layers", {}).get(module, {})):
                stored[module] = found
    with understood(name):
        cache = _cache_amax(tensors) if dialect.fp8_cache else {}
        _check_decoded(tensors)
        if not (stored or dialect.fp8_cache):
            raise BittrueError(f"it claims to be {dialect.name}, but no layer has such scales; mend its config.json.")
    unread = {key: Unread(tensor.shape, tensor.detach) for key, tensor in tensors.items()}
    for module, found in stored.items():
        if isinstance(dialect, GptOss):
            shape = len(found.weights), *found.weights[0].shape[::-1]
            unread[module] = Unread(shape, partial(_expanded, stored, module, experts=True))
        else:
            unread[f"{module}.weight"] = Unread(found.weights[0].shape, partial(_expanded, stored, module))
    model = build(unread)
    with located(name):
        held = _placed(model, stored, Path(name).name)
        if dialect.fp8_cache:
            held.recipe, held.cache_amax = replace(held.recipe, kv_cache=el.E4M3), _for_each_attention(model, cache)
    setattr(model, fixed.ATTRIBUTE, held)
    return model


def _expanded(stored: Mapping[str, Stored], module: str, experts: bool = False) -> Tensor:
    values = [torch.from_numpy(weight.values()) for weight in stored[module].weights]
    return torch.stack([matrix.T for matrix in values]) if experts else values[0]


def _check_decoded(tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if (tensor.element_size() == 1 and not key.endswith("bias")) or key.endswith("_packed"):  # "bias": a mask
            raise BittrueError(
                f"the tensor {key} is {tensor.dtype}, and its quantization_config gives it no scale or no use; "
                "check that config.json belongs to these weights."
            )


def _cache_amax(tensors: dict[str, Tensor]) -> dict[tuple[str, str], float]:
    matches = filter(None, map(_CACHE_SCALE.fullmatch, list(tensors)))
    return {(match[1], match[2]): amax_behind(FP8, Parts(tensors, "").number(match[0])) for match in matches}


def _for_each_attention(model: Any, amax: dict[tuple[str, str], float]) -> dict[str, tuple[float, float]]:
    """A checkpoint with an FP8 cache and no scales for it means scales of one."""
    anatomy = Anatomy(model)
    found = [name for name, module in anatomy.modules.items() if anatomy.attends(name) and list(module.children())]
    if strays := [module for module, _ in amax if module not in found]:
        raise BittrueError(f"the cache scales of {strays[0]} fit no attention layer; give one with a wide cache.")
    return {name: (amax.get((name, "k"), el.E4M3.max), amax.get((name, "v"), el.E4M3.max)) for name in found}


def _placed(model: Any, stored: Mapping[str, Stored], name: str) -> fixed.Fixed:
    """Each stored matrix at its place in the model, under a recipe with a rule for each."""
    held, rules = fixed.Fixed(Recipe(name, ()), Shelf() if pager_of(model) else {}), dict[str, Rule]()
    waiting: dict[str, Callable[[], Stored]] = {module: partial(stored.__getitem__, module) for module in stored}
    layers = list(layers_of(model))
    for layer in layers:
        if not (found := _gathered(model, layer, waiting)):
            continue
        rule = Rule(found.weights[0].scheme, found.activations, layer.name, (layer.op,))
        if rules.setdefault(layer.name, rule) != rule:
            raise _uneven(layer)
        held.weights[layer.site] = list(found.weights)
        if found.input_amax is not None:
            held.input_amax[layer.site] = found.input_amax
    if wide := [layer for layer in layers if layer.name in rules and layer.site not in held.weights]:
        raise _uneven(wide[0])
    modules, skipped = dict(model.named_modules()), getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for module in waiting:  # A table is looked up, not multiplied, so its values are all that it needs.
        if not (
            isinstance(modules.get(module), torch.nn.Embedding) or any(re.search(p, f"{module}.") for p in skipped)
        ):
            raise BittrueError(
                f"the scales of {module} fit no layer that bittrue can emulate; give the original model."
            )
    linear = {replace(rules.get(layer.name, Rule()), match="*", ops=None) for layer in layers if layer.op == "linear"}
    listed = list(rules.values())
    if len(linear) == 1:  # one wildcard says the same
        listed = [*(rule for rule in listed if rule.ops != ("linear",)), *linear]
    held.recipe = Recipe(name, tuple(listed))
    return held


def _gathered(model: Any, layer: Layer, waiting: MutableMapping[str, Callable[[], Stored]]) -> Stored | None:
    """The matrices that make up one parameter. Its experts share one input scale, the largest, as in servers."""
    if layer.key in waiting:
        return waiting.pop(layer.key)()
    pieces = pieces_of(model, layer)
    found = [waiting.pop(piece.name)() for piece in pieces if piece.name in waiting]
    if not found:
        return None
    if type(layer.module).__name__ == "Conv1D" or layer.op == "conv":
        raise BittrueError(
            f"{layer.name} is no linear layer, so its scales run the wrong way; give the original model."
        )
    if len(found) < len(pieces) or len({(each.weights[0].scheme, each.activations) for each in found}) > 1:
        raise _uneven(layer)
    experts: dict[int, list[Quantized]] = {}
    for piece, each in zip(pieces, found, strict=True):
        (weight,), others = each.weights, experts.setdefault(piece.expert, [])
        if piece.rows.start % weight.scheme.rows or (others and not _stackable(others[0], weight)):
            raise _uneven(layer)
        others.append(weight)
    amax = max((each.input_amax for each in found if each.input_amax is not None), default=None)
    return Stored([stacked(parts) for parts in experts.values()], found[0].activations, amax)


def _stackable(first: Quantized, second: Quantized) -> bool:
    if isinstance(first, Affine) and isinstance(second, Affine):
        return np.array_equal(first.groups, second.groups) and first.scheme.block != "tensor"
    return type(first) is type(second)


def _uneven(layer: Layer) -> BittrueError:
    return BittrueError(
        f"the matrices of {layer.name} run as one, but differ in their formats or blocks; give one where they agree."
    )
