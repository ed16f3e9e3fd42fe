"""The patterns of structured sparsity. Each keeps half of every group along K."""

from bittrue.base import names

GROUPS = {"2:4": 4, "4:8": 8, "1:2": 2}  # "4:8" keeps two of four adjacent pairs


def get_pattern(pattern: object) -> str:
    return names.choose("sparsity pattern", pattern, GROUPS)
