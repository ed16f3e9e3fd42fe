"""Each shim does what its callers count on. `make lowest` runs these on the oldest transformers too."""

import pytest
import torch
import transformers as hf

from bittrue.compat import transformers as compat
from tests.support.checkpoints import tensors_in, tiny


@pytest.mark.parametrize(("kind", "changes"), [("Mixtral", {"num_local_experts": 11}), ("GPTNeoX", {})])
def test_tensors_are_renamed_and_stacked_as_transformers_does_it(kind, changes, tmp_path):
    tiny(kind, **changes).save_pretrained(tmp_path)
    model, stored = hf.AutoModelForCausalLM.from_pretrained(tmp_path), tensors_in(tmp_path)
    conversions = compat.Conversions(fresh := tiny(kind, **changes), stored)
    made = {name: x for group in conversions.groups for name, x in conversions.converted(group, stored.get).items()}
    torch.testing.assert_close(made, model.state_dict(), rtol=0, atol=0)
    conversions.remember(fresh)
    for each in (model, fresh):
        torch.testing.assert_close(compat.as_saved(each, made), stored, rtol=0, atol=0)


def test_what_a_model_says_of_itself():
    model = tiny(tie_word_embeddings=True)
    assert list(compat.tied_pairs(model)) == [("lm_head.weight", "model.embed_tokens.weight")]
    assert not compat.has_own_code(model)
    assert any("mtp" in pattern for pattern in compat.skipped_tensors(hf.Qwen3NextForCausalLM))


def test_an_unfilled_model_draws_no_random_numbers():
    config, state = tiny().config, torch.get_rng_state()
    assert compat.unfilled(lambda: hf.LlamaForCausalLM(config)).num_parameters() > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_implementations_are_restored_unless_they_would_be_fetched():
    eager, model = tiny("Mixtral", attn_implementation="eager", experts_implementation="eager"), tiny("Mixtral")
    wanted = compat.implementations(eager)
    assert compat.implementations(model) != wanted
    compat.set_implementations(model, wanted)
    compat.set_implementations(model, {"attention": {"": "someone/kernel"}})
    assert compat.implementations(model) == wanted == {"attention": {"": "eager"}, "experts": {"": "eager"}}


def test_files(folder):
    assert compat.cached_file(str(folder), "config.json") == folder / "config.json"
    assert compat.cached_files(str(folder), ["config.json"]) == [folder / "config.json"]
    assert compat.cached_file(str(folder), "absent.json") is None
    with pytest.raises(OSError, match=r"absent\.json"):
        compat.cached_file(str(folder), "absent.json", required=True)
