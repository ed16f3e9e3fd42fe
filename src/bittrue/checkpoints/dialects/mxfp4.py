"""gpt-oss's MXFP4. Each parameter holds all the experts of a layer, and is named like its scales, less their ending."""

from collections.abc import Mapping
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.checkpoints.dialects.matrices import Parts
from bittrue.checkpoints.dialects.scaled import Scaled
from bittrue.nn.state.layer import WeightState
from bittrue.quant.layouts import unpack_fp4
from bittrue.quant.quantized import Quantized
from bittrue.recipes.recipe import Rule


class GptOss(Scaled):
    marker = "_scales"

    def matrix(self, parts: Parts, rule: Rule, noted: Mapping[str, Any]) -> WeightState:
        blocks, scales = (parts.take(name, torch.uint8).numpy() for name in ("_blocks", "_scales"))
        if blocks.shape != (*scales.shape, 16) or scales.ndim != 3:
            raise BittrueError(f"{parts.prefix}_blocks must hold 16 bytes for each scale; use a sound checkpoint.")
        pairs = zip(blocks.reshape(*scales.shape[:2], -1), scales, strict=True)
        return WeightState([Quantized.from_codes("mxfp4", unpack_fp4(codes), exponents) for codes, exponents in pairs])
