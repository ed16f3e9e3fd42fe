"""Linear layers that have run before on activations like these, and need no planning again."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.formats import elements as el
from bittrue.gemm.compiled import MOST_ROWS, Compiled, Layer, compiled
from bittrue.gemm.operands import Prepared, Side
from bittrue.nn.intercept.sites import Site
from bittrue.nn.session import NARROW_DTYPES, Session
from bittrue.nn.state.layer import WeightState
from bittrue.plans.routes import Route

DTYPES = {torch.float32: el.FP32, **NARROW_DTYPES}
_PLAIN = Tensor, torch.nn.Parameter
_KEPT = 3  # shapes of activations, for each weight


@dataclass(frozen=True)
class Planned:
    """What the general path worked out for one product."""

    site: Site
    held: WeightState
    weight: Side | Prepared
    way: Route
    amax: float | None


@dataclass(eq=False)
class _Known:
    planned: Planned
    layer: Layer
    shape: tuple[int, ...]
    dtype: torch.dtype
    siblings: list[tuple[Tensor, object]]  # whose amax its scale depends on, and what was kept of each at the time

    @cached_property
    def call(self) -> Compiled | None:
        return compiled(self.layer)


def is_plain(x: object) -> bool:
    """A tensor whose address and strides say all, and which no gradient is being recorded for."""
    if type(x) not in _PLAIN or (x.requires_grad and torch.is_grad_enabled()):  # type: ignore[attr-defined]
        return False
    return x.is_cpu and x.layout is torch.strided and x.dtype in DTYPES and not (x.is_nested or x.is_neg())  # type: ignore[attr-defined]


class Linear:
    """One call. What is known of a weight is kept among its live codes, and so is forgotten when they are."""

    def __init__(self, session: Session, x: Tensor, w: Tensor, bias: Tensor | None, circumstances: Hashable) -> None:
        self.session, self.x, self.w, self.bias = session, x.contiguous(), w, bias
        self.key = x.shape, x.dtype, bias is None or (bias.dtype, bias.shape), session.epoch, circumstances

    def _known(self) -> dict[Hashable, _Known]:
        return self.session.codes.of(self.w).setdefault(threading.get_ident(), {})  # type: ignore[no-any-return]

    def again(self) -> Tensor | None:
        session, bias = self.session, self.bias
        known = self._known().get(self.key) if session.codes.keeps(self.w) else None
        if known is None or known.call is None:
            return None
        planned = known.planned
        if planned.site.holder.weight(planned.site.key) is not planned.held:
            return None
        for weight, kept in known.siblings:
            if session.codes.of(weight) is not kept:
                return None
        y = self.x.new_empty(known.shape, dtype=known.dtype)
        if not known.call(self.x.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr()):
            return None
        session.run.count(planned.way.datapath, planned.way.note)
        return y

    def remember(self, planned: Planned, y: Tensor) -> None:
        x, bias, known = self.x, self.bias, self._known()
        if (
            (before := known.get(self.key))
            and before.planned.weight is planned.weight
            and before.planned.held is planned.held
        ):
            before.siblings = self._siblings(planned)
            return
        if y.dtype not in DTYPES or (bias is not None and bias.shape != y.shape[-1:]):
            return
        formats = DTYPES[x.dtype], DTYPES[y.dtype], None if bias is None else DTYPES[bias.dtype]
        layer = Layer(x.shape[:-1].numel(), x.shape[-1], planned.weight, planned.way, planned.amax, *formats)
        known[self.key] = _Known(planned, layer, tuple(y.shape), y.dtype, self._siblings(planned))
        if len(known) > _KEPT:
            del known[next(iter(known))]

    def _siblings(self, planned: Planned) -> list[tuple[Tensor, object]]:
        weights: list[Any] = [module.weight for module in planned.site.siblings or ()]
        return [(weight, self.session.codes.of(weight)) for weight in weights if weight is not self.w]


def linear_of(session: Session, operands: tuple[Any, Any, Any], circumstances: Hashable) -> Linear | None:
    """If x, the weight and the bias are such as a compiled call takes."""
    x, w, bias = operands
    if session.watchers or not (type(w) is torch.nn.Parameter and is_plain(w) and is_plain(x) and w.ndim == 2):
        return None
    if not (
        x.ndim and x.numel() <= MOST_ROWS * x.shape[-1] and (bias is None or (is_plain(bias) and bias.is_contiguous()))
    ):
        return None
    return Linear(session, x, w, bias, circumstances)
