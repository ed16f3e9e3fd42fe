"""Estimates of time, memory, energy and area. docs/cost.md describes them. Nothing here needs torch."""

from bittrue.cost.operators.attention import attention
from bittrue.cost.operators.collectives import collective
from bittrue.cost.operators.gemm import gemm
from bittrue.cost.serving.search import frontier, serve
from bittrue.cost.silicon.mac import mac
from bittrue.cost.silicon.movement import dataflows
from bittrue.cost.training import train

__all__ = ["attention", "collective", "dataflows", "frontier", "gemm", "mac", "serve", "train"]
