"""What happened while a model was emulated."""

from collections import Counter
from dataclasses import dataclass, field

from bittrue.hardware.datapath import Datapath, weakest
from bittrue.hardware.gpus import IDEAL


@dataclass(frozen=True)
class StoredWeight:
    op: str
    elements: int
    bits: float  # for each, scales included


@dataclass
class Run:
    emulated: int = 0  # products in the recipe's formats, on the GPU's arithmetic
    native: int = 0  # products left in float32 or float64 on purpose
    escaped: Counter[str] = field(default_factory=Counter)  # "module: operation" that ran natively unasked
    unused_rules: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # where the GPU could not follow the recipe
    datapaths: list[Datapath] = field(default_factory=list, repr=False)
    weights: dict[str, StoredWeight] = field(default_factory=dict, repr=False)

    @property
    def evidence(self) -> str:
        """The weakest evidence behind any datapath that ran, or "ideal" if none did."""
        return weakest(*(dp.evidence for dp in self.datapaths)) if self.datapaths else IDEAL

    def count(self, datapath: Datapath | None, note: str = "") -> None:
        self.emulated += 1
        if datapath and not any(dp is datapath for dp in self.datapaths):
            self.datapaths.append(datapath)
        if note and note not in self.notes:
            self.notes.append(note)

    def __str__(self) -> str:
        lines = [
            f"{self.emulated} products emulated ({self.evidence}), {self.native} native, {self.escaped.total()} escaped"
        ]
        lines += [f"escaped: {place} ({count})" for place, count in self.escaped.items()]
        lines += [f"unused rule: {rule}" for rule in self.unused_rules]
        return "\n".join(lines + self.notes)


def escape_notes(escaped: Counter[str]) -> list[str]:
    """One sentence, or none if nothing escaped."""
    places = [*list(escaped)[:3], *(["..."] if len(escaped) > 3 else [])]
    return [f"{escaped.total()} products escaped, and ran natively: {', '.join(places)}."] if escaped else []
