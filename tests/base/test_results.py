import math
from dataclasses import dataclass, field

from bittrue.base.results import UNLISTED, Record, Result, as_json


@dataclass(frozen=True)
class Row(Record):
    loss: float
    model: object = field(default=math, metadata=UNLISTED)


@dataclass(frozen=True)
class Table(Result):
    rows: tuple[Row, ...]
    by_name: dict[str, Row]


def test_a_result_is_plain_versioned_json():
    table = Table((Row(1.5), Row(math.inf)), {"a": Row(math.nan)})
    assert table.to_json() == {"version": 1, "rows": [{"loss": 1.5}, {"loss": None}], "by_name": {"a": {"loss": None}}}
    assert as_json(table, finite=False)["rows"][1] == {"loss": math.inf}
