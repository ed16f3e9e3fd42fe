"""How each library spells a quantised layer. docs/checkpoints.md lists the tensors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.checkpoints.arguments import FORMATS, named, scheme_from
from bittrue.checkpoints.matrices import Parts, Stored, amax_behind
from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES, Scheme
from bittrue.quant.layouts import unpack_fp4
from bittrue.quant.quantized import Quantized
from bittrue.quant.variants import Affine

FP8 = SCHEMES["fp8"]


class Dialect:
    """Making one checks the configuration, before any weight is fetched."""

    name: str
    marker: str  # how the name of a quantised layer's scales ends
    fp8_cache = False

    def read(self, parts: Parts, exact: dict[str, Any]) -> Stored | None:
        """None if the configuration leaves this layer wide. `exact` is what bittrue's export noted about it."""
        raise NotImplementedError

    def parts(self, tensors: dict[str, Tensor]) -> Iterator[Parts]:
        for name in [name for name in tensors if name.endswith(self.marker)]:
            yield Parts(tensors, name.removesuffix(self.marker.lstrip(".")))


def _unknown(what: str, value: object, known: str) -> BittrueError:
    return BittrueError(f"its {what} is {value!r}, which bittrue cannot read; give a checkpoint with {known}.")


def _is_fp8_cache(table: dict[str, Any] | None) -> bool:
    if table and (scheme_from(table) != FP8 or table.get("dynamic") or not table.get("symmetric", True)):
        raise _unknown("kv_cache_scheme", table, "a wide cache, or static per-tensor FP8")
    return bool(table)


@dataclass(frozen=True)
class _Group:
    weights: Scheme
    symmetric: bool
    activations: Scheme | None
    static: bool


class CompressedTensors(Dialect):
    marker = ".weight_scale"

    def __init__(self, config: dict[str, Any]) -> None:
        groups = list((config.get("config_groups") or {}).values())
        for table in (config, *groups) if groups else ():
            if (table is config or table.get("format")) and table.get("format") not in FORMATS:
                raise _unknown("format", table.get("format"), f"one of {', '.join(FORMATS)}")
        if (packing := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise _unknown("sparsity format", packing, "dense weights")
        if config.get("transform_config"):
            raise _unknown("transform_config", "a set of rotations", "none")
        self.targets = {target: found for group in groups for found in [_group(group)] for target in group["targets"]}
        self.ignored = list(config.get("ignore") or [])
        self.fp8_cache = _is_fp8_cache(config.get("kv_cache_scheme"))
        self.name = "compressed-tensors"

    def _group_of(self, module: str) -> _Group | None:
        """A name comes before a pattern, and a pattern before a class."""

        def matches(target: str) -> bool:
            return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module

        if any(map(matches, self.ignored)):
            return None
        patterns = sorted(target for target in self.targets if target.startswith("re:") and matches(target))
        classes = ["Embedding"] * ("embed" in module) + ["Linear"]
        return next((self.targets[target] for target in (module, *patterns, *classes) if target in self.targets), None)

    def read(self, parts: Parts, exact: dict[str, Any]) -> Stored | None:
        if (group := self._group_of(parts.prefix[:-1])) is None:
            return None
        multiplier, activations, amax = None, group.activations, None
        if group.weights.global_scale:
            multiplier = _multiplier(parts.number("weight_global_scale"), exact.get("weight_multiplier"))
        weight = parts.affine(parts.matrix(group.weights, multiplier=multiplier), group.symmetric)
        if activations and isinstance(weight, Affine):
            raise BittrueError(
                "its weights have zero points or reordered groups, which need wide activations; give one."
            )
        if activations and group.static:
            if activations.global_scale:
                scale = _multiplier(parts.number("input_global_scale"), exact.get("input_multiplier"))
            else:
                scale = parts.number("input_scale")
            activations = activations.varied(scale_rule=exact.get("input_scale_rule"))
            amax = amax_behind(activations, scale)
        for name in ("weight_zero_point", "input_zero_point"):
            parts.drop_if_zero(name)
        return Stored([weight], activations, amax)


def _group(table: dict[str, Any]) -> _Group:
    weights, inputs = table.get("weights"), table.get("input_activations")
    if not weights or table.get("output_activations"):
        raise _unknown("group for", table["targets"], "quantised weights and wide outputs in every group")
    scheme, symmetric = scheme_from(weights), weights.get("symmetric", True)
    if not (symmetric or scheme.element in (el.INT4, el.INT8)) or (inputs and not inputs.get("symmetric", True)):
        raise _unknown("symmetric", False, "zero points on integer weights only")
    if not inputs:
        return _Group(scheme, symmetric, None, False)
    activations, static = scheme_from(inputs), inputs.get("dynamic") is not True
    if static and not activations.uses_tensor_amax:
        raise _unknown("strategy for static input scales", inputs.get("strategy"), "static scales by tensor")
    return _Group(scheme, symmetric, activations, static)


def _multiplier(divisor: np.float32, noted: float | None) -> np.float32:
    """A reciprocal loses the last bit of some multipliers, so our export notes them. The tensor has the last word."""
    one = np.float32(1)
    return np.float32(noted) if noted and one / np.float32(noted) == divisor else one / divisor


class ModelOpt(Dialect):
    marker = ".weight_scale"

    def __init__(self, config: dict[str, Any]) -> None:
        config = config.get("quantization") or config
        schemes = {"FP8": FP8, "NVFP4": SCHEMES["nvfp4"].varied(scale_rule="modelopt")}
        if (algorithm := str(config.get("quant_algo")).upper()) not in schemes:
            raise _unknown("quant_algo", config.get("quant_algo"), "FP8 or NVFP4")
        cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
        if isinstance(cache, str) and cache.upper() != "FP8":
            raise _unknown("kv_cache_quant_algo", cache, "a wide cache, or FP8")
        self.fp8_cache = isinstance(cache, str) or _is_fp8_cache(cache)
        self.name, self.scheme = "modelopt", schemes[algorithm]

    def read(self, parts: Parts, exact: dict[str, Any]) -> Stored | None:
        multiplier = parts.number("weight_scale_2") if self.scheme.global_scale else None
        weight = parts.matrix(self.scheme, multiplier=multiplier)
        return Stored([weight], self.scheme, amax_behind(self.scheme, parts.number("input_scale")))


class FineGrainedFp8(Dialect):
    marker = ".weight_scale_inv"

    def __init__(self, config: dict[str, Any]) -> None:
        choices = {"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "scale_fmt": ("float", "ue8m0")}
        chosen = {key: str(config.get(key) or known[0]).lower() for key, known in choices.items()}
        for key, known in choices.items():
            if chosen[key] not in known:
                raise _unknown(key, config[key], " or ".join(known))
        rows, block = config.get("weight_block_size", (128, 128)) or (1, "tensor")
        self.name, self.weights = "fine-grained fp8", named(Scheme(el.E4M3, block, rows=rows))
        self.static = chosen["activation_scheme"] == "static"
        self.activations = FP8 if self.static else named(Scheme(el.E4M3, block))
        if chosen["scale_fmt"] == "ue8m0" and not self.static:
            self.activations = self.activations.varied(scale=el.E8M0, scale_rule="rceil")

    def read(self, parts: Parts, exact: dict[str, Any]) -> Stored | None:
        amax = amax_behind(FP8, parts.number("activation_scale")) if self.static else None
        return Stored([parts.matrix(self.weights, "weight_scale_inv")], self.activations, amax)


class GptOss(Dialect):
    """Each parameter holds all the experts of a layer, and is named like its scales, less their ending."""

    name, marker = "gpt-oss mxfp4", "_scales"

    def __init__(self, config: dict[str, Any]) -> None:
        """It has no settings."""

    def read(self, parts: Parts, exact: dict[str, Any]) -> Stored | None:
        blocks, scales = (parts.take(name, torch.uint8).numpy() for name in ("_blocks", "_scales"))
        if blocks.shape != (*scales.shape, 16) or scales.ndim != 3:
            raise BittrueError(f"{parts.prefix}_blocks must hold 16 bytes for each scale; use a sound checkpoint.")
        pairs = zip(blocks.reshape(*scales.shape[:2], -1), scales, strict=True)
        return Stored([Quantized.from_codes("mxfp4", unpack_fp4(codes), exponents) for codes, exponents in pairs])


_METHODS = {"compressed-tensors": CompressedTensors, "modelopt": ModelOpt, "fp8": FineGrainedFp8, "mxfp4": GptOss}


def dialect_of(config: dict[str, Any]) -> Dialect:
    method = config.get("quant_method") or (config.get("producer") or {}).get("name")
    if (kind := _METHODS.get(str(method).lower().replace("_", "-"))) is None:
        raise _unknown("quant_method", method, f"one of {', '.join(_METHODS)}, or the model that it was made from")
    dialect: Dialect = kind(config)
    return dialect
