"""The time of a collective: a latency for each step, and the bytes that each GPU sends."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.cost.estimate import Constants, Estimate, Number, beyond_timings, check_sizes, fit_for, labels, largest
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.chips.rates import Chip

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
ALGORITHMS = ("auto", "ring", "switch")
SERVER_ALL_REDUCE = "server_all_reduce"  # an inference server's own kernel, which starts sooner than NCCL's
MOST_GPUS = 1 << 20
TIMED_GPUS = 8
# Assumed: no timing between nodes was to hand.
_NETWORK_HOP_SECONDS = 5e-6
_NETWORK_EFFICIENCY = 0.8


@dataclass(frozen=True, kw_only=True)
class CollectiveEstimate(Estimate):
    parts: dict[str, float]  # seconds, which add up
    algorithm: str
    sent_bytes: float  # by each GPU, inside its node


def collective(op: str, nbytes: int, *, gpu: Path | str, gpus: int, algorithm: str = "auto") -> CollectiveEstimate:
    """`nbytes` is the full buffer: the result of an all-gather, the input of the others.

    >>> [collective("all_reduce", size, gpu="h100", gpus=8).bound for size in (1 << 10, 1 << 29)]
    ['latency', 'link']
    """
    op, algorithm = names.choose("collective", op, OPS), names.choose("algorithm", algorithm, ALGORITHMS)
    check_sizes(nbytes=nbytes)
    check_count("gpus", gpus, 2, MOST_GPUS)
    chip = get_chip(gpu)
    check_algorithm(chip, algorithm)
    if algorithm == "switch" and op != "all_reduce":
        raise BittrueError(f"Only all_reduce is modelled in the switch; give algorithm='ring' for {op}.")
    fit, inside = fit_for("collective", chip, (op,)), min(gpus, chip.node_gpus)
    options = protocols(chip, op, fit.constants, float(nbytes), inside, algorithm)
    name, latency, link = min(options, key=lambda option: float(option[1] + option[2]))
    parts = {"latency": float(latency), "link": float(link), "network": float(between_nodes(chip, op, nbytes, gpus))}
    return CollectiveEstimate(
        seconds=sum(parts.values()),
        bound=largest(parts),
        parts=parts,
        algorithm="direct" if op == "all_to_all" else name,
        sent_bytes=float(nbytes if name == "switch" else nbytes * _share_sent(op, inside)),
        **labels(chip, (*fit.notes, *scale_doubts(chip, gpus), *beyond_timings("collective", nbytes=nbytes))),
    )


def check_algorithm(chip: Chip, algorithm: str) -> None:
    if algorithm == "switch" and not (chip.switch_reduces and chip.nvlink_gbps):
        raise BittrueError(f"{chip} has no switch that reduces; choose ring, or a GPU from Hopper on with NVSwitch.")


def scale_doubts(chip: Chip, gpus: int) -> list[str]:
    if gpus > chip.node_gpus:
        return [f"Nothing was timed between nodes; a node of {chip} has {chip.node_gpus} GPUs."]
    return [f"Collectives were timed on at most {TIMED_GPUS} GPUs."] * (gpus > TIMED_GPUS)


def _passes(op: str) -> int:
    return 2 if op.endswith("all_reduce") else 1


def _share_sent(op: str, gpus: Number) -> Number:
    return _passes(op) * (gpus - 1) / gpus


def protocols(
    chip: Chip, op: str, c: Constants, nbytes: Number, gpus: Number, algorithm: str = "auto"
) -> list[tuple[str, Number, Number]]:
    """The algorithm, latency and transfer time of each way to run `op` inside a node. The library takes the fastest.

    A ring sends small messages eagerly, which wastes bandwidth, and large ones in bulk, which takes longer to start.
    """
    steps = _passes(op) * np.minimum(gpus - 1, 7 / 3 * np.log2(np.maximum(gpus, TIMED_GPUS)))  # trees take over
    rate = chip.link_gbps * 1e9 / np.where(gpus > 2, c["crowding"], 1)
    eager, transfer = (c["launch_us"] + steps * c["step_us"]) * 1e-6, nbytes * _share_sent(op, gpus) / rate
    bulk = eager + c["bulk_us"] * 1e-6 * np.log2(gpus)
    options = []
    if algorithm != "switch":
        options += [("ring", eager, transfer / c["eager_efficiency"]), ("ring", bulk, transfer / c["bulk_efficiency"])]
    if algorithm != "ring" and _passes(op) == 2 and chip.switch_reduces and chip.nvlink_gbps:
        efficiency = c.get("switch_efficiency", c["bulk_efficiency"])
        options.append(("switch", bulk, nbytes * (1 + 1 / gpus) / (rate * efficiency)))
    return options


def fastest(options: list[tuple[str, Number, Number]]) -> Number:
    return np.min([latency + transfer for _, latency, transfer in options], axis=0)


def between_nodes(chip: Chip, op: str, nbytes: Number, gpus: int, spacing: int = 1) -> Number:
    """The ranks are `spacing` GPUs apart. Those in a node share the work, except in an all-to-all."""
    inside = min(gpus, max(1, chip.node_gpus // spacing))
    if (nodes := math.ceil(gpus / inside)) == 1:
        return 0.0
    sent = nbytes * _share_sent(op, nodes) / (1 if op == "all_to_all" else inside)
    hops = _passes(op) * math.ceil(math.log2(nodes))
    return hops * _NETWORK_HOP_SECONDS + sent / (chip.network_gbps * 1e9 * _NETWORK_EFFICIENCY)


def collective_seconds(
    chip: Chip, op: str, nbytes: Number, gpus: int, algorithm: str = "auto", spacing: int = 1
) -> Number:
    inside, seconds = min(gpus, chip.node_gpus // spacing), between_nodes(chip, op, nbytes, gpus, spacing)
    if inside < 2:
        return seconds
    constants = fit_for("collective", chip, (op,)).constants
    return seconds + fastest(protocols(chip, op, constants, nbytes, inside, algorithm if _passes(op) == 2 else "auto"))


def send_seconds(chip: Chip, nbytes: Number, same_node: bool) -> Number:
    """From one GPU to one other."""
    rate = chip.link_gbps if same_node else chip.network_gbps
    return _NETWORK_HOP_SECONDS + nbytes / (rate * 1e9 * _NETWORK_EFFICIENCY)
