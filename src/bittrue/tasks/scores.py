"""Running totals of how a candidate's predictions differ from the reference's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 16  # predictions at a time, so that a large vocabulary stays in the cache
Score = tuple[int, float, int, float]  # of one window: its predictions, surprise, agreements and divergence


class Expected:
    """The reference's predictions in one window, with all that the candidates have in common worked out once."""

    def __init__(self, logits: Tensor, ids: Tensor) -> None:
        """`logits` is [tokens, vocabulary]."""
        self._size, self._next = len(ids) - 1, ids[1:, None].to(logits.device).split(_ROWS)
        self._logs = [rows.float().log_softmax(-1) for rows in logits[:-1].split(_ROWS)]
        self._chances, self._best = [p.exp() for p in self._logs], [_argmax(p) for p in self._logs]
        self._impossible = any(p.amin() == -math.inf for p in self._logs)
        surprise = -sum(p.gather(1, ids).double().sum().item() for p, ids in zip(self._logs, self._next, strict=True))
        self.own_score: Score = self._size, surprise, self._size, 0.0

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
        return self._size, surprise, agreements, divergence


def _argmax(rows: Tensor) -> Tensor:
    """On a CPU, NumPy's is many times quicker than torch's."""
    return torch.from_numpy(rows.numpy().argmax(-1)) if rows.is_cpu else rows.argmax(-1)


@dataclass
class Tally:
    """Sums over windows. Tokens in one window are correlated, so the interval treats each window as one sample."""

    windows: int = 0
    predictions: int = 0
    surprise: float = 0.0  # negative log-likelihood
    agreements: int = 0
    divergence: float = 0.0
    squares: tuple[float, float, float] = (0.0, 0.0, 0.0)  # of each window's divergence d and size n: dd, dn, nn

    def add(self, score: Score) -> None:
        size, surprise, agreements, divergence = score
        self.surprise, self.agreements = self.surprise + surprise, self.agreements + agreements
        self.windows, self.predictions = self.windows + 1, self.predictions + size
        self.divergence += divergence
        dd, dn, nn = self.squares
        self.squares = dd + divergence**2, dn + divergence * size, nn + size**2

    @property
    def perplexity(self) -> float:
        mean = self.surprise / self.predictions
        return math.inf if mean > 700 else math.exp(mean)

    @property
    def top1(self) -> float:
        return self.agreements / self.predictions

    @property
    def kl(self) -> float:
        return max(self.divergence / self.predictions, 0.0)

    @property
    def kl_ci95(self) -> tuple[float, float] | None:
        """Student's interval around `kl`, from the cluster-robust standard error. One window gives none."""
        if self.windows < 2 or not math.isfinite(self.kl):
            return None
        dd, dn, nn = self.squares
        spread = max(dd - 2 * self.kl * dn + self.kl**2 * nn, 0.0) * self.windows / (self.windows - 1)
        half = student_t95(self.windows - 1) * math.sqrt(spread) / self.predictions
        return max(self.kl - half, 0.0), self.kl + half


def student_t95(freedom: int) -> float:
    """The t within which 95% of Student's distribution lies. With t = sqrt(n) tan(a), its density is cos(a)^(n-1)."""
    angles = torch.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 100_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(angles[1 + int(torch.searchsorted(mass, 0.95 * mass[-1]))])
