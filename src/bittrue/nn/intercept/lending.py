"""Giving a model's own modules a plan and states for one block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module

from bittrue.base.errors import BittrueError
from bittrue.nn.state.layer import ATTRIBUTE, Owner, States, attach, states_of
from bittrue.plans.plan import Plan


def check_loaded(model: object, caller: str) -> None:
    if not isinstance(model, Module):
        raise BittrueError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}; wrap it in one.")
    if any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        raise BittrueError("Some of the model's weights are lazy or on the meta device; load it, and run it once.")


def owner_of(model: Module, lent_too: bool = True) -> Owner | None:
    """Of the quantised model that this is, holds, or is part of."""
    owners = {state.owner for _, _, state in states_of(model) if lent_too or not state.lent}
    if len(owners) > 1:
        raise BittrueError("This module holds several quantised models, each with its own plan; take them one by one.")
    return next(iter(owners), None)


@contextmanager
def lent(model: Module, plan: Plan, states: States) -> Iterator[Owner]:
    """For a model that has no states of its own."""
    modules = list(model.modules())
    attach(model, owner := Owner(plan), states, lent=True)
    try:
        yield owner
    finally:
        for module in modules:
            vars(module).pop(ATTRIBUTE, None)
