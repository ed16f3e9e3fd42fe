"""One option for each group, as a mixed-integer linear programme."""

from collections.abc import Callable, Sequence

import numpy as np

from bittrue.base.errors import BittrueError
from bittrue.workflows.search.options import Group, Option

Measure = Callable[[Option], float]
_SOLVER_SECONDS = 60


def total(groups: Sequence[Group], choices: Sequence[str], measure: Measure) -> float:
    return sum(measure(group.options[choice]) for group, choice in zip(groups, choices, strict=True))


def least(groups: Sequence[Group], measure: Measure) -> list[str]:
    return [min(group.options.items(), key=lambda entry: measure(entry[1]))[0] for group in groups]


def assign(groups: Sequence[Group], cost: Measure, limited: Measure, budget: float) -> list[str]:
    """The choices of least `cost` whose `limited` adds up to at most `budget`; failing that, of least `limited`."""
    from scipy import optimize, sparse

    floor = least(groups, limited)
    if (room := budget - total(groups, floor, limited)) <= 0:
        return floor
    # The solver's tolerances are absolute, so both measures are brought near 1. What alone is over budget is left out.
    entries = [
        (row, name, cost(option), share)
        for row, group in enumerate(groups)
        for name, option in group.options.items()
        if (share := (limited(option) - limited(group.options[floor[row]])) / room) <= 1
    ]
    rows, names, costs, shares = map(np.array, zip(*entries, strict=True))
    one_each = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    for slack in (0, 1e-5):  # It may overstep a bound by its tolerance.
        result = optimize.milp(
            costs * (len(costs) / (costs.sum() or 1)),
            integrality=1,
            bounds=optimize.Bounds(0, 1),
            constraints=[optimize.LinearConstraint(one_each, 1, 1), optimize.LinearConstraint(shares, ub=1 - slack)],
            options={"time_limit": _SOLVER_SECONDS},
        )
        if result.x is not None and total(groups, choices := names[result.x > 0.5].tolist(), limited) <= budget:
            return list(choices)
    raise BittrueError(f"The solver found no plan ({result.message}); try another budget, or fewer --recipes.")
