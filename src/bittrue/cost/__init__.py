"""Estimates of time, memory, energy and area. docs/cost.md describes them. Nothing here needs torch."""

from bittrue.cost.attending import attention
from bittrue.cost.circuits import mac
from bittrue.cost.linear import gemm
from bittrue.cost.movement import dataflows
from bittrue.cost.network import collective
from bittrue.cost.serving import frontier, serve
from bittrue.cost.training import train

__all__ = ["attention", "collective", "dataflows", "frontier", "gemm", "mac", "serve", "train"]
