"""A model, and what calibration fixed about it, as a compressed-tensors checkpoint."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from bittrue.base.errors import BittrueError
from bittrue.checkpoints import shards as files
from bittrue.checkpoints.arguments import arguments_for, format_for, microscaled_format
from bittrue.checkpoints.holding import Formats
from bittrue.checkpoints.layers import Layer, as_saved, layers_of, pieces_of
from bittrue.checkpoints.matrices import tensor_scale
from bittrue.checkpoints.packing import pack_words
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import SCHEMES, Scheme
from bittrue.nn.state.layer import Fixed
from bittrue.nn.state.paging import holding, units
from bittrue.quant.layouts import pack_fp4
from bittrue.quant.quantized import Quantized
from bittrue.quant.variants import rows_of

_DTYPES: dict[Format | Scheme | None, torch.dtype] = {el.BF16: torch.bfloat16, el.FP16: torch.float16}


class Writer:
    def __init__(self, model: Any, fixed: Fixed, chosen: dict[str, Formats], saved_as: torch.dtype | None) -> None:
        """`chosen` comes from `quantised_layers`, and `saved_as` is the dtype of the model's own files."""
        self.model, self.fixed, self.chosen = model, fixed, chosen
        self.layers = {layer.key: layer for layer in layers_of(model)}
        self.dtype = _DTYPES.get(fixed.recipe.dtype, torch.float16 if saved_as == torch.float16 else torch.bfloat16)
        if any(microscaled_format(weights) for weights, _ in chosen.values()):
            self.dtype = torch.bfloat16  # compressed-tensors expands these to nothing else
        self.groups: dict[tuple[Formats, bool], list[str]] = {}  # with whether the input scale is static
        self.exact: dict[str, dict[str, Any]] = {}

    def write(self, folder: Path, shard_bytes: int) -> None:
        files.write_tensors(folder, self._tensors(), shard_bytes)
        config = copy.deepcopy(self.model.config)
        config.dtype, config.quantization_config = self.dtype, self.quantization_config()
        config.architectures = [type(self.model).__name__]
        if any(self.layers[key].site[1] != key for key in self.chosen):  # The embedding keeps its own, wide values.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if self.model._auto_class:  # the model's own code
            custom_object_save(self.model, folder, config=config)
        config.save_pretrained(folder)
        # Its own save_pretrained refuses settings that many published models have, such as an unused temperature.
        self.model.generation_config.to_json_file(folder / "generation_config.json")
        record = {"version": files.VERSION, "bittrue": version("bittrue"), "recipe": self.fixed.recipe.name}
        files.write_json(folder / files.RECORD, record | {"layers": self.exact})

    def summary(self) -> list[dict[str, Any]]:
        """Each pair of formats, with the layers that have it."""
        return [
            {
                "weights": weights.name,
                "activations": activations and activations.name,
                "format": format_for(weights, activations),
                "layers": [self.layers[key].name for key, own in self.chosen.items() if own == (weights, activations)],
            }
            for weights, activations in dict.fromkeys(self.chosen.values())
        ]

    def _tensors(self) -> Iterator[dict[str, Tensor]]:
        wide: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by block, of which a streamed model holds one
        blocks, seen = [f"{name}." for name, _ in units(self.model)], set()
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            if key in self.chosen:
                yield from self._quantised(self.layers[key])
            elif id(tensor) not in seen:
                seen.add(id(tensor))
                wide[next(filter(key.startswith, blocks), "")][key] = self.fixed.parameters.get(key, tensor)
        for block in wide.values():
            with holding(self.model, block.values()):
                saved = as_saved(self.model, {key: tensor.detach() for key, tensor in block.items()})
            while saved:
                key, tensor = saved.popitem()
                yield {key: _narrowest(tensor, self.dtype)}
        for module, largest in self.fixed.cache_amax.items() if self.fixed.recipe.kv_cache else ():
            scales = (tensor_scale(SCHEMES["fp8"], amax) for amax in largest)
            yield {f"{module}.{side}_scale": _number(scale) for side, scale in zip("kv", scales, strict=True)}

    def _quantised(self, layer: Layer) -> Iterator[dict[str, Tensor]]:
        formats = weights, activations = self.chosen[layer.key]
        amax = self.fixed.input_amax.get(layer.site) if activations and activations.uses_tensor_amax else None
        if layer.site not in self.fixed.weights or (activations and activations.global_scale and amax is None):
            raise BittrueError(f"No text reaches {layer.name}, so it was never evaluated; leave it wide with a rule.")
        for piece in pieces_of(self.model, layer):
            whole = self.fixed.weights[layer.site][piece.expert]
            assert isinstance(whole, Quantized)
            weight = rows_of(whole, piece.rows)
            if not (np.isfinite(weight.scale_values()).all() and np.isfinite(amax or 0)):
                raise BittrueError(f"The scales of {layer.key} hold NaN or infinity; use a sound model and other text.")
            parts, exact = _weight_parts(weight, format_for(weights, activations)), dict[str, Any]()
            if weight.tensor_scale is not None:
                exact["weight_multiplier"] = float(weight.tensor_scale)
            if activations and amax is not None:
                scale, exact["input_scale_rule"] = tensor_scale(activations, amax), activations.scale_rule
                if activations.global_scale:
                    parts["input_global_scale"], exact["input_multiplier"] = 1 / _number(scale), float(scale)
                else:
                    parts["input_scale"] = _number(scale)
            if exact:
                self.exact[piece.name] = exact
            # A loader may look a layer up by its name in the file, or by its name in the model.
            targets = [piece.name, *[layer.name] * (layer.weight.ndim == 2 and layer.name != piece.name)]
            self.groups.setdefault((formats, amax is not None), []).extend(targets)
            yield {f"{piece.name}.{name}": tensor for name, tensor in parts.items()}

    def quantization_config(self) -> dict[str, Any]:
        groups = []
        for ((weights, activations), static), targets in self.groups.items():
            dynamic = "local" if activations and activations.global_scale else not static
            groups.append(
                {
                    "targets": ["Linear"] if len(self.groups) == 1 else targets,
                    "format": format_for(weights, activations),
                    "weights": arguments_for(weights),
                    "input_activations": activations and arguments_for(activations, dynamic),
                    "output_activations": None,
                }
            )
        wide = [layer for key, layer in self.layers.items() if key not in self.chosen]
        ignored = [name for layer in wide for name in (layer.name, *(p.name for p in pieces_of(self.model, layer)))]
        formats = {str(group["format"]) for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": list(dict.fromkeys(ignored)),
            "kv_cache_scheme": arguments_for(SCHEMES["fp8"], False) if self.fixed.recipe.kv_cache else None,
        }


def _narrowest(tensor: Tensor, preferred: torch.dtype) -> Tensor:
    """In 16 bits if that loses nothing."""
    for dtype in (preferred, torch.bfloat16, torch.float16) if tensor.is_floating_point() else ():
        if torch.equal((narrow := tensor.to(dtype)).to(tensor.dtype), tensor):
            return narrow
    return tensor


def _number(value: np.float32) -> Tensor:
    return torch.tensor([float(value)], dtype=torch.float32)


def _weight_parts(weight: Quantized, format_name: str) -> dict[str, Tensor]:
    scheme, codes, scales = weight.scheme, weight.unpacked(), torch.tensor(weight.stored_scales)
    if scheme.element == el.E2M1:
        parts = {"weight_packed": torch.tensor(pack_fp4(codes))}
    elif format_name == "pack-quantized":
        words = pack_words(codes, scheme.element.bits)
        parts = {"weight_packed": torch.tensor(words), "weight_shape": torch.tensor(weight.shape)}
    else:
        parts = {"weight": torch.tensor(codes).view(torch.int8 if scheme.element == el.INT8 else torch.float8_e4m3fn)}
    if weight.tensor_scale is not None:  # It multiplies here, and divides there.
        parts["weight_global_scale"], scales = 1 / _number(weight.tensor_scale), scales.view(torch.float8_e4m3fn)
    scales = scales.to(_DTYPES.get(scheme.scale, scales.dtype))  # as wide as they were evaluated
    return parts | {"weight_scale": scales.reshape(1) if scheme.block == "tensor" else scales}
