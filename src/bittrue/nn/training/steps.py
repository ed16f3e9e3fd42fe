"""What training remembers from one backward pass to the next: amax histories, the step, and widened layers."""

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from bittrue.base.errors import BittrueError, BittrueWarning, check_count
from bittrue.compat.torch import after_backward, in_backward, parallel_group
from bittrue.formats import elements as el
from bittrue.nn.training.health import Gauge, Health, Widen, Widened, wider_recipe
from bittrue.recipes.training import Delayed

VERSION = 1  # of the state
_Pending = dict[str, tuple[float, Delayed]]  # by operand: the amax of this step


class Training:
    """A step is one backward pass. Only its end changes anything, so a forward pass can be repeated freely."""

    def __init__(self, recipe: str = "", seed: int = 0, health: int = 0, widen: Widen | None = None) -> None:
        check_count("seed", seed, 0)
        check_count("health", health := int(health) if isinstance(health, bool) else health, 0)
        if not isinstance(widen, Widen | None):
            raise BittrueError(f"widen={widen!r} is not allowed; give a bt.Widen, such as bt.Widen('bf16').")
        self.recipe, self.seed, self.every, self.policy = recipe, int(seed), health or int(bool(widen)), widen
        self.step = 0
        self.health: list[Health] = []
        self.widened: dict[str, Widened] = {}
        self.changes = 0  # goes up with each step, and each state that is loaded
        self._scaling: dict[str, dict[str, Any]] = {}  # by operand: its "history", and the "amax" that its scale is for
        self._strikes: dict[str, int] = {}
        self._group: Any = None  # of the ranks that train the model together
        self._begin_step()

    def _begin_step(self) -> None:
        self._pending: _Pending = {}
        self._gauges: dict[tuple[str, str, str], Gauge] = {}
        self._narrow: set[str] = set()  # the measured layers that a rule covers
        self._draws: Counter[str] = Counter()
        self._in_step = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}

    def forward_begins(self, sharded_over: Any = None) -> None:
        if in_backward():  # a checkpoint is being recomputed
            self.backward_runs()
            return
        if self._in_step:  # the last backward pass raised
            self._begin_step()
        self._group = parallel_group() or sharded_over or self._group

    def backward_runs(self) -> None:
        """A reentrant checkpoint nests its own passes. It recomputes first, so the outermost pass ends the step."""
        if not self._in_step:
            self._in_step = True
            after_backward(self._end_step)

    def amax(self, operand: str) -> float | None:
        return self._scaling.get(operand, {}).get("amax")

    def record(self, operand: str, amax: float, delayed: Delayed) -> None:
        _raise_to(self._pending, operand, amax, delayed)

    def draw(self, operand: str) -> int:
        """A seed that no other step, rank or use of the operand has."""
        self._draws[operand] += 1
        key = self.seed, dist.get_rank(self._group) if self._group else 0, self.step, operand, self._draws[operand]
        return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")

    @property
    def measuring(self) -> bool:
        return bool(self.every) and self.step % self.every == 0

    def gauge(self, layer: str, product: str, operand: str, fmt: str, narrow: bool) -> Gauge:
        if narrow:
            self._narrow.add(layer)
        return self._gauges.setdefault((layer, product, operand), Gauge(fmt))

    def _end_step(self) -> None:
        readings = [gauge.reading(self.step, *key) for key, gauge in self._gauges.items()]
        self.health += readings
        verdicts: dict[str, str | None] = {}
        for reading in readings:
            if self.policy and reading.layer in self._narrow and reading.layer not in self.widened:
                verdicts[reading.layer] = verdicts.get(reading.layer) or self.policy.breach(reading)
        amaxes, verdicts = self._from_all_ranks(self._pending, verdicts)
        self.step += 1
        self._begin_step()
        for operand, (amax, delayed) in amaxes.items():
            self._rescale(self._scaling.setdefault(operand, {"history": [], "amax": None}), amax, delayed)
        self.changes += 1
        for layer, reason in verdicts.items():
            self._judge(layer, reason)

    def _from_all_ranks(self, amaxes: _Pending, verdicts: dict[str, str | None]) -> tuple[_Pending, dict[str, Any]]:
        """By name, since the ranks may have used different experts."""
        if self._group is None:
            return amaxes, verdicts
        ranks: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(ranks, (amaxes, verdicts), self._group)
        amaxes, verdicts = {}, {}
        for their_amaxes, their_verdicts in ranks:
            for operand, found in their_amaxes.items():
                _raise_to(amaxes, operand, *found)
            verdicts |= {layer: verdicts.get(layer) or reason for layer, reason in their_verdicts.items()}
        return amaxes, verdicts

    @staticmethod
    def _rescale(scaling: dict[str, Any], amax: float, delayed: Delayed) -> None:
        scaling["history"] = [*scaling["history"], amax][-delayed.history :]
        top = max(scaling["history"]) if delayed.algorithm == "max" else amax
        if 0 < top < math.inf:
            scaling["amax"] = min(top * 2.0**delayed.margin, el.FP32.max / 2)

    def _judge(self, layer: str, reason: str | None) -> None:
        strikes = self._strikes.pop(layer, 0) + 1
        if reason and self.policy and strikes >= self.policy.patience:
            self.widened[layer] = Widened(self.step, layer, self.policy.to, reason)
            warnings.warn(str(self.widened[layer]), BittrueWarning, stacklevel=1)
        elif reason:
            self._strikes[layer] = strikes

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "recipe": self.recipe,
            "step": self.step,
            "seed": self.seed,
            "scaling": {
                operand: dict(scaling, history=[*scaling["history"]]) for operand, scaling in self._scaling.items()
            },
            "strikes": dict(self._strikes),
            "widened": [entry._asdict() for entry in self.widened.values()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["version"] != VERSION:
                raise BittrueError(
                    f"The state has version {state['version']!r}, and this bittrue reads {VERSION}; upgrade bittrue."
                )
            if state["recipe"] != self.recipe:
                raise BittrueError(f"The state is of {state['recipe']}, not {self.recipe}; resume in that recipe.")
            for key in ("step", "seed"):
                check_count(key, state[key], 0)
            scaling = {
                operand: {"history": [*map(float, each["history"])], "amax": each["amax"] and float(each["amax"])}
                for operand, each in state["scaling"].items()
            }
            strikes = {layer: int(count) for layer, count in state["strikes"].items()}
            widened = {entry["layer"]: Widened(**entry) for entry in state["widened"]}
            for entry in widened.values():
                wider_recipe(entry.to)
        except BittrueError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise BittrueError(f"That is no training state ({error!r}); give what run.state_dict() returned.") from None
        self.step, self.seed = state["step"], state["seed"]
        self._scaling, self._strikes, self.widened = scaling, strikes, widened
        self.changes += 1


def _raise_to(amaxes: _Pending, operand: str, amax: float, delayed: Delayed) -> None:
    amaxes[operand] = max(amax, amaxes.get(operand, (0.0,))[0]), delayed
