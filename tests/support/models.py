"""Tiny models and operations that several test files share."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from bittrue.nn.state.layer import states_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
DECODER = SIZES | {"vocab_size": 100, "num_key_value_heads": 2, "tie_word_embeddings": True}


def build(name, **options):
    ids, pixels = torch.randint(100, (2, 9)), torch.randn(2, 3, 16, 16)
    model, x = {
        "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **options)), ids),
        "gpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=100, n_embd=64, n_layer=2, n_head=4)), ids),
        "mixtral": lambda: (hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=2, **options)), ids),
        "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)), pixels),
        "resnet": lambda: (hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)), pixels),
    }[name]()
    return model.eval(), x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def recipe_file(tmp_path, *rules):
    path = tmp_path / "recipe.toml"
    path.write_text("".join(f"[[rules]]\n{rule}\n" for rule in rules))
    return path


def error(y, expected):
    return ((y - expected).norm() / expected.norm()).item()


OPERATIONS = {
    "matmul": (torch.matmul, (2, 1, 3, 5), (4, 5, 6)),
    "vector": (lambda a, b: a @ b, (5,), (2, 5, 6)),
    "mv": (torch.mv, (3, 5), (5,)),
    "dot": (torch.dot, (5,), (5,)),
    "bmm": (lambda a, b: a.bmm(mat2=b), (2, 3, 5), (2, 5, 4)),
    "out": (lambda a, b: torch.mm(a, b, out=torch.empty(3, 4)), (3, 5), (5, 4)),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b, beta=2, alpha=3), (3, 4), (3, 5), (5, 4)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c / 0, a, b, beta=0), (4,), (2, 3, 5), (2, 5, 4)),
    "addbmm": (torch.addbmm, (4,), (2, 3, 5), (2, 5, 4)),
    "linear": (F.linear, (2, 0, 5), (4, 5), (4,)),
    "einsum": (lambda a, b: torch.einsum("bqhd,bkhd->bhqk", a, b), (2, 3, 4, 5), (1, 6, 4, 5)),
    "einsum dots": (lambda a, b: torch.einsum("...ij,...jk", [a, b]), (2, 3, 4, 5), (3, 5, 2)),
    "einsum three": (lambda *x: torch.einsum("iij,jkz,kl->li", *x), (3, 3, 4), (4, 2, 2), (2, 5)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])), (3, 4, 5), (5, 3, 2)),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding="same", dilation=3), (4, 11), (6, 4, 3)),
    "conv2d": (lambda *x: F.conv2d(*x, (2, 1), (1, 2), (1, 2), 2), (2, 4, 7, 8), (6, 2, 3, 2), (6,)),
    "conv3d": (lambda x, w: F.conv3d(x, w, stride=2), (1, 2, 5, 5, 4), (3, 2, 2, 3, 1)),
    "transposed": (lambda *x: F.conv_transpose2d(*x, 2, (1, 3), 1, 2), (2, 4, 5, 6), (4, 3, 3, 2), (6,)),
}


def codes_of(model):
    """The fixed codes of a quantised model, by its parameters' names: one matrix for each expert."""
    states = ((state.name, key, held) for _, _, state in states_of(model) for key, held in state.weights.items())
    return {f"{name}.{key}".lstrip("."): held.codes for name, key, held in states if held.codes}
