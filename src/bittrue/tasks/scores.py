"""Running totals of how a candidate's predictions differ from the reference's."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Score(NamedTuple):
    """Of one batch. Each field adds up over batches."""

    predictions: int
    surprise: float  # the negative log-likelihood of the right answers
    agreements: int  # predictions whose likeliest answer is the reference's
    divergence: float  # KL(reference || candidate), summed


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
        from scipy.special import stdtrit  # scipy.stats.t.ppf, which would take a second longer to import

        dd, dn, nn = self.squares
        spread = max(dd - 2 * self.kl * dn + self.kl**2 * nn, 0.0) * self.windows / (self.windows - 1)
        half = float(stdtrit(self.windows - 1, 0.975)) * math.sqrt(spread) / self.predictions
        return max(self.kl - half, 0.0), self.kl + half
