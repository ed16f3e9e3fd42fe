"""Fit the cost model's constants to measured timings, write them to fitted.json, and print the model's error.

Usage: fit_cost.py [MODEL ...] [--shared FOLDER] [--score]

A fifth of the shapes is held out of every fit. "Validation" is the error on those. "Unseen GPU" is the error on all
of a GPU's rows when it must borrow its nearest relative's constants.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import cost_kernels as kernels
import numpy as np
from cost_kernels import Group
from cost_serving import serving_groups

from bittrue.cost import estimate
from bittrue.cost.estimate import Constants

OUTPUT = Path(estimate.__file__).with_name("fitted.json")
SHARED = Path(__file__).parents[2] / "shared"
GROUPS = {
    "gemm": kernels.gemm_groups,
    "power": kernels.power_groups,
    "attention": kernels.attention_groups,
    "collective": kernels.collective_groups,
    "experts": kernels.expert_groups,
    "serving": serving_groups,  # last, because it builds on the others
}
# For each constant: the least, the first guess and the most that make physical sense.
_COMMON = {
    "launch_us": (0.5, 5, 200),
    "math_efficiency": (0.02, 0.8, 1),
    "memory_efficiency": (0.1, 0.85, 1),
    "overlap": (1, 3, 12),
}
RANGES = {
    "gemm": _COMMON
    | {
        "quantize_efficiency": (0.02, 0.5, 2),  # above 1: the activation is still in L2
        "feed_bytes_per_clock": (2, 50, 128),  # the most that shared memory delivers
        "store_bytes_per_clock": (0.5, 16, 256),
        "clocks_per_k": (0.05, 1.5, 100),
        "split_us": (0.2, 3, 1000),
        "last_wave": (0.02, 0.6, 1),
        "l2_reach": (0.02, 0.3, 2),
        "throttle": (0.005, 0.1, 2),
    },
    "power": {"base_share": (0.1, 0.3, 0.9), "math_share": (0.1, 0.8, 3), "memory_share": (0.2, 0.4, 3)},
    "attention": _COMMON
    | {
        "softmax_overlap": (1, 2, 12),
        "setup_efficiency": (0.01, 0.7, 20),
        "feed_bytes_per_clock": (1, 50, 512),
        "block_us": (0.01, 1, 50),
        "sequence_us": (0.0005, 0.02, 2),
        "last_wave": (0.02, 0.5, 4),
    },
    "collective": {
        "launch_us": (1, 6, 50),
        "step_us": (0.01, 0.8, 10),
        "bulk_us": (0.5, 12, 500),
        "eager_efficiency": (0.01, 0.3, 1),
        "bulk_efficiency": (0.01, 0.7, 1),
        "switch_efficiency": (0.2, 0.6, 1),
        "crowding": (0.7, 1.05, 50),
    },
    "experts": _COMMON
    | {"shuffle_efficiency": (0.02, 0.6, 4), "padding_rows": (1, 32, 256), "imbalance": (0.01, 0.3, 3)},
    "serving": {
        "step_us": (10, 500, 5000),
        "layer_us": (0.5, 10, 200),
        "routing_us": (0.5, 10, 200),
        "latent_us": (0.5, 20, 200),
        "sync_us": (0.1, 3, 50),
        "request_us": (0.1, 5, 200),
        "attention_factor": (0.5, 1, 3),
        "experts_factor": (0.3, 1, 3),
        "all_reduce_factor": (0.5, 1, 4),
        "prefill_factor": (0.7, 1.1, 3),
        "prefill_layer_us": (1, 100, 5000),
        "prefill_routing_us": (1, 300, 5000),
        "stall_share": (0.2, 0.8, 1),
        "queue": (0.01, 0.5, 5),
    },
}
_PULL = 0.03  # toward the first guess, so that a constant which the rows do not decide stays sensible
_POOLED_PULL = 0.3  # toward the fit to all GPUs, for servers: they run the same software, but not the same models
_FEWEST_ROWS = 12  # a kernel with fewer borrows its constants
_MOST_ROWS = 900  # of a group, in a fit


def fit(groups: list[Group], prior: Constants | None = None) -> dict[str, float]:
    """Least squares on the logarithm of the ratio, with a loss that turns linear beyond 5%."""
    from scipy.optimize import least_squares

    ranges = {name: span for name, span in RANGES[groups[0].model].items() if name not in groups[0].unused}
    low, guess, high = np.log(list(ranges.values())).T
    pull = _PULL
    if prior:
        guess, pull = np.clip(np.log([prior[name] for name in ranges]), low + 0.01, high - 0.01), _POOLED_PULL
    rows = [np.random.default_rng(0).permutation(np.flatnonzero(~group.held_out))[:_MOST_ROWS] for group in groups]

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = dict(zip(ranges, np.exp(logs), strict=True))
        errors = [g.weight * np.log(g.ratios(constants, some)) for g, some in zip(groups, rows, strict=True)]
        return np.concatenate([*errors, pull * (logs - guess)])

    starts = [guess]
    if "split_us" in ranges:  # a library that never splits k is a separate minimum
        starts.append(np.where([name == "split_us" for name in ranges], high - 0.1, guess))
    options = {"bounds": (low, high), "loss": "soft_l1", "f_scale": 0.05, "ftol": 1e-3, "max_nfev": 40}
    best = min((least_squares(residuals, start, **options) for start in starts), key=lambda result: result.cost)
    return {name: float(f"{value:.3g}") for name, value in zip(ranges, np.exp(best.x), strict=True)}


def fit_all(groups: list[Group]) -> dict[str, dict[str, dict[str, float]]]:
    together = defaultdict(list)
    for group in groups:
        if group.weight:
            together[group.chip.name, group.kernels[0]].append(group)
    table = defaultdict(dict)
    pooled = fit([group for group in groups if group.weight]) if groups[0].model == "serving" else None
    for (gpu, kernel), members in sorted(together.items()):
        if sum(np.count_nonzero(~group.held_out) for group in members) >= _FEWEST_ROWS:
            table[gpu][kernel] = fit(members, pooled)
    return dict(table)


def errors(groups: list[Group], table: dict[str, dict[str, Constants]]) -> dict[tuple[str, str], list[float]]:
    """Absolute percentage errors, by label and split."""
    found = defaultdict(list)
    # Each GPU's serving constants lean on the others' rows, so to leave one out is to fit again.
    served = {group.chip.name for group in groups if group.model == "serving"}
    apart = {gpu: fit_all([group for group in groups if group.chip.name != gpu]) for gpu in served}
    for group in groups:
        others = {gpu: entry for gpu, entry in table.items() if gpu != group.chip.name}
        if group.model == "serving":
            others = apart[group.chip.name]
        everything = np.ones_like(group.held_out)
        splits = [("training", table, ~group.held_out), ("validation", table, group.held_out)]
        for split, source, rows in splits + [("unseen GPU", others, everything)] * bool(others):
            constants = estimate.borrow(source, group.model, group.chip, group.kernels).constants
            ratios = group.ratios(constants, rows)
            found[group.label or group.model, split].extend(100 * abs(ratios - 1))
            if split == "unseen GPU":
                found[group.label or group.model, f"unseen {group.chip}"].extend(100 * abs(ratios - 1))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(GROUPS)}; default: all")
    parser.add_argument("--shared", type=Path, default=SHARED, help="holds measured/ and model-configs/")
    parser.add_argument("--score", action="store_true", help="print the errors of the present constants, and fit none")
    args = parser.parse_args()
    if unknown := set(args.models) - set(GROUPS):
        parser.error(f"unknown model {min(unknown)}")
    if not (args.shared / "measured").is_dir():
        parser.error(f"{args.shared} has no folder measured/; give --shared")
    table = estimate.fitted_table()
    for model in (model for model in GROUPS if model in (args.models or GROUPS)):
        groups = list(GROUPS[model](args.shared / "measured"))
        if not args.score:
            table[model] = fit_all(groups)
            estimate.fit_for.cache_clear()
            _write(table)
        for (label, split), found in sorted(item for item in errors(groups, table[model]).items() if item[1]):
            print(
                f"{label:32} {split:20} median {np.median(found):5.1f}%, mean {np.mean(found):5.1f}%, {len(found)} rows"
            )


def _write(table: estimate.Table) -> None:
    """One line for each GPU and kernel."""

    def text(entry: dict, depth: int) -> str:
        if depth == 4:
            return json.dumps(entry)
        lines = ",\n".join(f"{' ' * depth}{json.dumps(key)}: {text(value, depth + 1)}" for key, value in entry.items())
        return f"{{\n{lines}\n{' ' * (depth - 1)}}}"

    OUTPUT.write_text(f'{{"version": 1, "fitted_by": "scripts/fit_cost.py", "constants": {text(table, 1)}}}\n')


if __name__ == "__main__":
    main()
