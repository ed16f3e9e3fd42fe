import inspect
import json
import runpy
import shutil
import textwrap
import warnings

import pytest
import torch
import transformers as hf

import bittrue as bt
from bittrue.gemm.compiled import Compiled
from bittrue.kernels.cpu import decode
from bittrue.models import calibrating
from tests.support.places import ROOT

PROMPT = "The river"


@pytest.fixture
def generate(run, folder):
    def call(*options, model=folder, prompt=PROMPT, status=0):
        said = run("generate", model, "--prompt", prompt, "--tokens", "12", *options, status=status)
        return json.loads(said) if "--json" in options else said

    return call


def test_it_says_what_transformers_generates(generate, folder):
    with warnings.catch_warnings(action="error", category=FutureWarning):
        result = generate("--recipe", "mxfp4,fp32", "--gpu", "ideal", "--dtype", "fp32", "--json")
    model, tokenizer = bt.load(folder), hf.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(PROMPT).input_ids])
    original = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    with bt.emulate(model, "mxfp4", gpu="ideal", dtype="fp32"):
        rounded = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    narrow, wide = result["rows"]
    assert (result["version"], result["reference"]["ids"], narrow["ids"]) == (1, original, rounded)
    assert (narrow["text"], wide["same_tokens"]) == (tokenizer.decode(rounded), 12)
    same = narrow["same_tokens"]
    assert (original[:same], original[same] != rounded[same]) == (rounded[:same], True)


@pytest.mark.parametrize("recipe", ["nvfp4+gptq", "fp8+kv8"])
def test_an_export_says_what_its_recipe_says(recipe, generate, run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "TOKENS", 512)
    run("export", folder, "--recipe", recipe, "-o", tmp_path / "out")
    result = generate("--reference", folder, "--recipe", recipe, "--json", model=tmp_path / "out")
    stored, made = result["rows"]
    assert stored | {"recipe": recipe} == made
    assert result["reference"] == generate("--recipe", "bf16", "--json")["reference"]
    assert "--reference" in generate(model=tmp_path / "out")


def test_ideal_decodes_weights_in_registers(generate, monkeypatch):
    """Each layer's first token is planned, and the others run the launches that its second lists."""
    rows, answers, launches, call = [], [], decode.launches, Compiled.__call__
    monkeypatch.setattr(decode, "launches", lambda x, w, out: rows.append((len(x), w.fmt.name)) or launches(x, w, out))
    monkeypatch.setattr(Compiled, "__call__", lambda *given: answers.append(call(*given)) or answers[-1])
    generate("--recipe", "nvfp4", "--gpu", "ideal")
    assert (rows.count((1, "e2m1")), rows.count((1, "bf16"))) == (2 * 2 * 7, 2)  # two blocks of 7 layers, and a head
    assert answers == [True] * (10 * 2 * 7 + 11)


def test_two_columns_of_plain_text(generate):
    said = generate("--recipe", "mxfp4", "--gpu", "h100", "--tokens", "60", prompt="[red]\x1b[2J\udcff")
    assert said.startswith("Prompt: [red]\\x1b[2J")
    assert said.splitlines()[2].split()[:4] == ["float32", "mxfp4", "on", "h100"]
    assert ("weight-only: h100" in said, "They part at token" in said) == (True, True)
    assert max(map(len, said.splitlines())) <= 80
    assert said.replace("\n", "").isprintable()


def test_chat_and_the_end_of_a_turn(generate, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "chat")
    (model / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    ids = generate("--recipe", "bf16", "--json", prompt=f"Q: {PROMPT} A:")["reference"]["ids"]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3]]}))
    found = generate("--recipe", "bf16", "--chat", "--json", model=model)["reference"]["ids"]
    assert found == ids[: ids.index(ids[3]) + 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--recipe nvfp4"),
        (["--recipe", "nvpf4"], "Did you mean"),
        (["--recipe", "fp8", "--prompt", ""], "empty"),
        (["--recipe", "fp8", "--tokens", "0"], "--tokens"),
        (["--recipe", "fp8", "--tokens", "2048"], "at most 2048"),
        (["--recipe", "fp8", "--chat"], "no chat template"),
        (["--recipe", "fp8", "--calibration", "absent.txt"], "Cannot read"),
    ],
)
def test_bad_options(options, words, generate):
    assert words in generate(*options, status=2)


def test_the_example_of_an_own_loop(folder, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "own_evaluation.py"))
    example["main"](folder)
    lines = capsys.readouterr().out.splitlines()
    original, fp8, nvfp4 = (float(line.split()[1]) for line in lines)
    assert 0 < abs(fp8 - original) < abs(nvfp4 - original)
    assert all(line.endswith(" 0 escaped") and " 0 products" not in line for line in lines[1:])
    body = textwrap.dedent(inspect.getsource(example["main"]).partition("\n")[2])
    assert body in (ROOT / "docs" / "reference" / "generate.md").read_text(encoding="utf-8")
