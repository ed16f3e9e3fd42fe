"""Running totals of how a candidate's predictions differ from the reference's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 16  # predictions at a time, so that a large vocabulary stays in the cache


@dataclass
class Tally:
    """Sums over windows. Tokens in one window are correlated, so the interval treats each window as one sample."""

    windows: int = 0
    predictions: int = 0
    surprise: float = 0.0  # negative log-likelihood
    agreements: int = 0
    divergence: float = 0.0
    squares: tuple[float, float, float] = (0.0, 0.0, 0.0)  # of each window's divergence d and size n: dd, dn, nn

    def add(self, logits: Tensor, reference: Tensor, ids: Tensor) -> None:
        """One window. Both sets of logits are [tokens, vocabulary]."""
        size, divergence = len(ids) - 1, 0.0
        for rows in (slice(start, min(start + _ROWS, size)) for start in range(0, size, _ROWS)):
            q = logits[rows].float().log_softmax(-1)
            p = q if logits is reference else reference[rows].log_softmax(-1)
            self.surprise -= q.gather(1, ids[1:][rows, None]).double().sum().item()
            self.agreements += int((q.argmax(-1) == p.argmax(-1)).sum())
            divergence += torch.where(p > -math.inf, p.exp() * (p - q), 0).sum(-1).double().sum().item()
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
