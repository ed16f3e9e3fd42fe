"""Predicting the next token of a text."""

import math
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bittrue.plans.structure.layers import Structure
from bittrue.tasks.data import text
from bittrue.tasks.scores import Score
from bittrue.tasks.task import Batch, Data

_ROWS = 16  # predictions at a time, so that a large vocabulary stays in the cache
_OTHER_SENSES = re.compile(r"(^|[._])(vision|visual|image|audio|speech|video|multi_modal)([._]|$)|^model\.connector")


class CausalLM:
    def __init__(self) -> None:
        self._latest: dict[int, _Expected] = {}  # for as long as those logits last

    def scope(self, structure: Structure) -> Structure:
        return structure.without(_OTHER_SENSES.search)

    def batches(self, data: Data, processor: Any) -> Iterator[Batch]:
        return map(batch_of, text.windows(data.path, processor, data.total, data.window))

    def score(self, batch: Batch, reference: Any, candidate: Any) -> Score:
        if (expected := self._latest.get(key := id(reference.logits))) is None:
            expected = self._latest[key] = _Expected(reference.logits[0], batch["input_ids"][0])
            weakref.finalize(reference.logits, self._latest.pop, key)
        return expected.own_score if candidate is reference else expected.score(candidate.logits[0])


def batch_of(ids: list[int]) -> Batch:
    return {"input_ids": torch.tensor([ids]), "use_cache": False}


class _Expected:
    """The reference's predictions in one window, with all that the candidates have in common worked out once."""

    def __init__(self, logits: Tensor, ids: Tensor) -> None:
        """`logits` is [tokens, vocabulary]. They are large, so they are turned into log-probabilities in place."""
        self._size, self._next = len(ids) - 1, ids[1:, None].to(logits.device).split(_ROWS)
        self._logs = [rows.copy_(rows.log_softmax(-1)) for rows in logits[:-1].float().split(_ROWS)]
        self._chances, self._best = [p.exp() for p in self._logs], [_argmax(p) for p in self._logs]
        self._impossible = any(p.amin() == -math.inf for p in self._logs)
        surprise = -sum(p.gather(1, ids).double().sum().item() for p, ids in zip(self._logs, self._next, strict=True))
        self.own_score = Score(self._size, surprise, self._size, 0.0)

    def score(self, logits: Tensor) -> Score:
        surprise, agreements, divergence = 0.0, 0, 0.0
        parts = zip(logits[:-1].split(_ROWS), self._logs, self._chances, self._best, self._next, strict=True)
        for rows, p, chances, best, ids in parts:
            q = rows.float().log_softmax(-1)
            surprise -= q.gather(1, ids).double().sum().item()
            agreements += int((_argmax(q) == best).sum())
            terms = torch.sub(p, q, out=q).mul_(chances)
            if self._impossible:
                terms.masked_fill_(p == -math.inf, 0)
            divergence += terms.sum(-1).double().sum().item()
        return Score(self._size, surprise, agreements, divergence)


def _argmax(rows: Tensor) -> Tensor:
    """On a CPU, NumPy's is many times quicker than torch's."""
    return torch.from_numpy(rows.numpy().argmax(-1)) if rows.is_cpu else rows.argmax(-1)
