"""What a search must stay within."""

import math
from numbers import Real

from bittrue.base.errors import BittrueError


def check_budget(max_kl: object, bits: object) -> None:
    budgets = {option: value for option, value in (("--max-kl", max_kl), ("--bits", bits)) if value is not None}
    if len(budgets) != 1:
        raise BittrueError("Give one budget: either --max-kl, such as 0.1, or --bits, such as 6.")
    for option, budget in budgets.items():
        if isinstance(budget, bool) or not (isinstance(budget, Real) and 0 < float(budget) < math.inf):
            shown = f"{budget:g}" if isinstance(budget, float) else repr(budget)
            raise BittrueError(f"{option} {shown} is not allowed; give a number above 0.")
