"""From a text file to windows of tokens, without ever holding all of it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

from bittrue.base.errors import BittrueError
from bittrue.base.files import path_of
from bittrue.base.text import open_text

EVALUATION, CALIBRATION = (Path(__file__).with_name(f"{name}.txt") for name in ("evaluation", "calibration"))
_PIECE = 1 << 14  # characters tokenised at a time
_LONGEST_RECORD = 1 << 26
_CONTEXT = 64
_PHRASE = 16  # tokens in a row that two unrelated texts seldom share
_BEFORE_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def check_readable(*paths: Path) -> None:
    """Refuse a missing, empty or garbled file before a model is fetched for it."""
    for path in paths:
        if path_of(path).is_fifo() or path_of(path).is_char_device():
            raise BittrueError(f"{path} can be read only once; save the text in a file first.")
        if not any(piece.strip() for piece in _pieces(path)):
            raise BittrueError(f"{path} is empty; give a file with a few pages of text in it.")


def check_unseen(calibration: list[list[int]], evaluation: Iterable[list[int]]) -> None:
    """Refuse to evaluate on windows of tokens that mostly repeat those that calibration read."""

    def phrases(windows: Iterable[list[int]]) -> Iterator[tuple[int, ...]]:
        return (tuple(ids[i : i + _PHRASE]) for ids in windows for i in range(len(ids) - _PHRASE + 1))

    known = set(phrases(calibration))
    seen = Counter(phrase in known for phrase in phrases(evaluation))
    if seen[True] > seen.total() / 5:
        raise BittrueError(
            f"{seen[True] / seen.total():.0%} of the evaluation text is in the calibration text too, which would "
            "flatter the result; give different text to --text and --calibration."
        )


def windows(path: Path, tokenizer: Any, total: int, window: int) -> Iterator[list[int]]:
    """The first `total` tokens, with no special ones. A last window too short to predict anything is dropped."""
    stream = islice(tokens(path, tokenizer), total)
    while len(ids := list(islice(stream, window))) > 1:
        yield ids


def tokens(path: Path, tokenizer: Any) -> Iterator[int]:
    """The tokens of the whole text. Pieces are cut between two words, and tokenised behind what came before them."""

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    context = ""
    for piece in _pieces(path):
        yield from encode(context + piece)[len(encode(context)) if context else 0 :]
        context = piece[-_CONTEXT:]


def _pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        json_lines = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        waiting = ""
        for text in _records(file, path) if json_lines else iter(lambda: file.read(_PIECE), ""):
            for start in range(0, len(text), _PIECE):
                waiting += text[start : start + _PIECE]
                if len(waiting) >= _PIECE:
                    cut = match.end() if (match := _BEFORE_LAST_WORD.match(waiting)) else len(waiting)
                    yield waiting[:cut]
                    waiting = waiting[cut:]
        if waiting.strip():
            yield waiting


def _records(file: TextIO, path: Path) -> Iterator[str]:
    """The text of each line of JSON, with a blank line between two."""
    gap = ""
    for number in count(1):
        if not (line := file.readline(_LONGEST_RECORD)):
            return
        if len(line) == _LONGEST_RECORD:
            raise BittrueError(
                f"{path}, line {number}: longer than the limit of {_LONGEST_RECORD} characters; split it."
            )
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise BittrueError(f"{path}, line {number}: not valid JSON. Put one whole record on each line.") from None
        if isinstance(record, dict):
            fields = {key.lower(): value for key, value in record.items()}
            record = fields.get("text", fields.get("content"))
        if not isinstance(record, str):
            raise BittrueError(f'{path}, line {number}: no text. Give a string, or an object with a "text" field.')
        yield gap + record.encode("utf-8", "replace").decode()  # JSON can spell half a surrogate pair
        gap = "\n\n"
