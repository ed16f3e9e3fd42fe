"""`bittrue generate`: the likeliest token at each step, from the float32 model and from each candidate."""

import inspect
from pathlib import Path
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.models.calibrating import Progress
from bittrue.models.emulate import Emulation
from bittrue.models.memory import Placement
from bittrue.workflows.lineup import Lineup

VERSION = 1  # of the result's layout
_CACHE_NAMES = ("cache", "past_key_values")  # transformers is moving from the second to the first


def generate(
    lineup: Lineup, prompt: str, chat: bool, tokens: int, calibration: Path, progress: Progress, placement: Placement
) -> dict[str, Any]:
    tokenizer, given = lineup.source.tokenizer, _prompt_ids(lineup, prompt, chat, tokens)
    lineup.attach(lineup.candidates, lineup.prepare(calibration, len(given), placement), progress)
    ends = lineup.original.generation_config.eos_token_id
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
    steps = tokens * (1 + len(lineup.candidates))

    def said(model: Any, turn: int, what: str, emulation: Emulation | None = None) -> dict[str, Any]:
        ids: list[int] = []
        state: dict[str, Any] = {}
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        while len(ids) < tokens and not stops.intersection(ids[-1:]):
            progress(what, turn * tokens + len(ids), steps)
            if emulation:  # The prompt and one more token show what escapes; later tokens run the same code.
                emulation.products.audited = len(ids) < 2 or bool(emulation.run.escaped)
            fed = torch.tensor([ids[-1:] if state else given + ids], device=model.device)
            output = model(input_ids=fed, use_cache=True, **last_only, **state)
            if (logits := output.logits[0, -1]).isnan().any():
                raise BittrueError(f"The logits of {what} hold NaN: something overflowed. Try a wider recipe or dtype.")
            ids.append(int(logits.argmax()))
            state = next(({key: output[key]} for key in _CACHE_NAMES if key in output), {})
        # Some tokenizers drop the space before the first word of whatever they decode.
        before, whole = (tokenizer.decode(part, skip_special_tokens=True) for part in (given, given + ids))
        text = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids, skip_special_tokens=True)
        return {"text": text, "ids": ids}

    rows = []
    with torch.no_grad():
        original = said(lineup.original, 0, "float32")
        for turn, candidate in enumerate(lineup.candidates, 1):
            with candidate.running() as model:
                found = said(model, turn, str(candidate), candidate.emulation)
            pairs = enumerate(zip(original["ids"], found["ids"], strict=False))
            same = next((place for place, (a, b) in pairs if a != b), len(found["ids"]))
            about = {"recipe": candidate.recipe.name, "gpu": candidate.gpu_name, "dtype": candidate.dtype.name}
            evidence = {"evidence": candidate.emulation.run.evidence, "notes": candidate.notes}
            rows.append(about | found | {"same_tokens": same} | evidence)
    progress("done", steps, steps)
    reference = lineup.about_reference() | original
    return {"version": VERSION, "model": lineup.source.name, "prompt": prompt, "reference": reference, "rows": rows}


def _prompt_ids(lineup: Lineup, prompt: str, chat: bool, tokens: int) -> list[int]:
    source, longest = lineup.source, lineup.source.longest_window
    prompt = prompt.encode("utf-8", "replace").decode()  # a shell can pass bytes that are no text
    if chat:
        if not source.tokenizer.chat_template:
            raise BittrueError(f"{source.name} has no chat template; leave --chat out.")
        turns = [{"role": "user", "content": prompt}]
        prompt = source.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    ids = list(source.tokenizer(prompt, add_special_tokens=not chat, verbose=False).input_ids)
    if not ids:
        raise BittrueError("--prompt holds no token; give some text to continue.")
    if longest and len(ids) + tokens > longest:
        raise BittrueError(
            f"{source.name} reads at most {longest} tokens, and the prompt has {len(ids)}; cut it, or lower --tokens."
        )
    source.check_ids(ids)
    return ids
