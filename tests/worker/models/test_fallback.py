"""Models that are not built in run by transformers' code on the paged cache, or are refused."""

import json
import re
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import Gemma3nConfig
from transformers.models.olmo import modeling_olmo
from transformers.models.olmo3 import modeling_olmo3

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.checkpoint.overlay import overlaid
from stanchion_worker.models.loading import read_spec
from stanchion_worker.plan import Window
from stanchion_worker.runner import RunnerOptions
from tests.architectures import (
    UNSET,
    YARN,
    reference_logprobs,
    with_config,
    with_tensors,
    write_model,
)
from tests.worker.backends.stepping import FLOAT32, load, logits_after_reuse, logits_of
from tests.worker.models import proof
from tests.worker.models.proof import TOKENS

WINDOWS = {
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
# Its windows are fixed. Its layers without rope may scale queries by the token's row in the step.
LLAMA4 = {"no_rope_layer_interval": 2, "intermediate_size_mlp": 200, "num_local_experts": 2}
GEMMA3N = WINDOWS | {
    "num_kv_shared_layers": 1,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 12,
    "laurel_rank": 8,
}
MODELS = {
    "gpt2": {"num_attention_heads": 3, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},  # rotates part of a head, which is of 24 and so is padded
    "opt": {"num_attention_heads": 3},  # scales its queries itself
    "falcon": {"num_key_value_heads": UNSET, "head_dim": UNSET},  # has its own linear layers
    "ctrl": {"dff": 200},  # converts its table of positions to the type that it is run in
    "olmo": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},  # only beyond the context
    "olmo3": WINDOWS | {"rope_scaling": YARN},
    "cohere2": WINDOWS | {"head_dim": 24},
    "phimoe": {"sliding_window": 40, "num_local_experts": 4},  # only its mask has the window
    # A cap, and a scale of the embeddings that bfloat16 cannot hold.
    "vaultgemma": WINDOWS | {"attn_logit_softcapping": 1.5},
    # Sinks and more KV heads in the layers with a window, and values narrower than keys.
    "mimo_v2_flash": WINDOWS
    | {
        "head_dim": 24,
        "v_head_dim": 12,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    # A window begins at the context's last position but one.
    "llama4_text": LLAMA4 | {"attention_chunk_size": 33, "attn_temperature_tuning": False},
}
LONGROPE = {
    "head_dim": 24,
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 12,
        "long_factor": [4.0] * 12,
    },
}


def write_unlisted(folder, model_type, **overrides):
    """Under a name that no built-in family has."""
    return with_config(write_model(folder, model_type, **overrides), architectures=["Unlisted"])


@pytest.mark.parametrize("model_type", MODELS)
def test_every_logprob_matches_transformers_cold_cached_and_batched(tmp_path, model_type):
    folder = write_unlisted(tmp_path, model_type, **MODELS[model_type])
    assert proof.assert_matches_transformers(folder, num_ranks=1) < 2e-4


@pytest.mark.parametrize("model_type", ["gpt2", "cohere2"])
def test_batch_chunks_and_threads_change_no_bit(tmp_path, model_type):
    # Torch rounds an activation otherwise in the values that are left over from whole vectors.
    sizes = MODELS[model_type] | {"intermediate_size": 192}
    proof.assert_same_bits_on_cpu(write_model(tmp_path, model_type, **sizes))


@pytest.mark.parametrize("model_type", ["mimo_v2_flash", "gpt2"])
def test_the_self_check_is_told_of_sinks(tmp_path, model_type):
    folder = write_unlisted(tmp_path, model_type, **MODELS[model_type])
    operations = read_spec(RunnerOptions(folder=folder)).operations
    assert "attention" in operations
    assert ("attention_sinks" in operations) == (model_type == "mimo_v2_flash")


def test_windows_and_a_cap_work_on_an_accelerator(tmp_path):
    proof.assert_close_on("npu", write_model(tmp_path, "vaultgemma", **MODELS["vaultgemma"]))


def test_the_text_part_of_gemma_3n_is_served_without_its_towers(tmp_path):
    folder = write_model(tmp_path, "gemma3n_text", **GEMMA3N)
    expected = reference_logprobs(folder, TOKENS)
    text_config = json.loads((folder / "config.json").read_text())
    names = ["Gemma3nForConditionalGeneration"]
    Gemma3nConfig(text_config=text_config, architectures=names).save_pretrained(folder)
    with_tensors(
        folder,
        lambda tensors: (
            {
                re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): tensor
                for name, tensor in tensors.items()
            }
            | {"model.embed_vision.embedding.weight": torch.ones(4, 4)}
        ),
    )
    proof.assert_matches_transformers(folder, ("cpu",), num_ranks=1, expected=expected)


@pytest.mark.parametrize(
    ("max_model_len", "windows"), [(None, [Window(4096), None]), (4096, [None])]
)
def test_a_long_window_is_found_without_a_long_text(tmp_path, max_model_len, windows):
    sizes = {"sliding_window": 4096, "max_position_embeddings": 131_072}
    folder, lengths = write_model(tmp_path, "olmo3", **WINDOWS | sizes), []

    def note_length(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note_length):
        traits = load("portable", folder, max_model_len=max_model_len).traits
    assert [group.window for group in traits.groups] == windows
    assert traits.context_length == (max_model_len or 131_072)
    assert max(lengths) < 32


def hides_one_far_token(create, **arguments):
    return create(**arguments, and_mask_function=lambda _, __, query, key: key != 1500)


def keeps_the_first_token(create, **arguments):
    return create(**arguments, or_mask_function=lambda _, __, query, key: key == 0)


def narrows_its_mask(create, **arguments):
    mask = create(**arguments)
    return mask if mask is None else mask + torch.full_like(mask, -torch.inf).tril(-30)


def leaves_the_window_out(_create, **arguments):
    return modeling_olmo3.create_causal_mask(**arguments)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (hides_one_far_token, "by a rule that is no sliding or fixed window"),
        (keeps_the_first_token, "by a rule that is no sliding or fixed window"),
        (narrows_its_mask, "makes an attention mask of its own"),
        (leaves_the_window_out, "masks do not match; give --max-model-len 40"),
    ],
)
def test_a_mask_that_differs_only_in_a_long_text_is_refused(
    tmp_path, monkeypatch, change, complaint
):
    name = "create_sliding_window_causal_mask"
    monkeypatch.setattr(modeling_olmo3, name, partial(change, getattr(modeling_olmo3, name)))
    with pytest.raises(StartupError, match=complaint):
        load("portable", write_model(tmp_path, "olmo3", **WINDOWS))


def test_an_unknown_input_of_the_attention_is_refused_by_name(tmp_path, monkeypatch):
    forward = partialmethod(modeling_olmo.OlmoAttention.forward, num_picked=1000)
    monkeypatch.setattr(modeling_olmo.OlmoAttention, "forward", forward)
    with pytest.raises(StartupError, match="gives its attention `num_picked`"):
        load("portable", write_model(tmp_path, "olmo"))


@pytest.mark.parametrize(
    ("model_type", "overrides", "complaint"),
    [
        ("bloom", {}, "Unlisted cannot be served: it does not use transformers' attention"),
        ("gpt_neo", {"attention_types": [[["local"], 3]]}, "does not use transformers' attention"),
        ("falcon", MODELS["falcon"] | {"alibi": True}, "or adds a bias to it"),
        ("bert", {}, "is not causal"),
        ("lfm2", {"full_attn_idxs": [0]}, "keeps a recurrent or convolution state in layer 1"),
        ("moshi", {"sliding_window": 64, "ffn_dim": 200}, "give --max-model-len 64"),
        ("llama4_text", LLAMA4 | {"floor_scale": 8}, "differs from its own forward pass"),
        ("llama4_text", LLAMA4 | {"floor_scale": 1024}, "at positions up to 2,048"),
        ("phi3", LONGROPE, "beside a sequence at positions up to 2,048"),
    ],
)
def test_a_model_that_paging_would_spoil_is_refused(tmp_path, model_type, overrides, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        load("portable", write_unlisted(tmp_path, model_type, **overrides))
    assert "\n" not in str(refusal.value)


def test_a_type_that_has_no_causal_model_is_refused_by_name(tmp_path):
    folder = with_config(write_model(tmp_path, "olmo"), model_type="vit")
    with pytest.raises(StartupError, match="has no causal model of the type vit"):
        load("portable", folder)


@pytest.mark.parametrize("scale", [1, 0.0001])
def test_an_undeclared_convolution_is_found_however_small_its_weights(tmp_path, monkeypatch, scale):
    def add_token_before(_self, x):
        return scale * (x + torch.nn.functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", add_token_before)
    with pytest.raises(StartupError, match=r"beside another sequence, first in \S+\.mlp"):
        load("portable", write_model(tmp_path, "olmo"))


def test_a_rope_that_changes_with_the_length_is_served_below_the_change(tmp_path):
    folder = write_unlisted(tmp_path, "phi3", **LONGROPE)
    runner = load("cpu", folder, max_model_len=256, max_step_tokens=256, **FLOAT32)
    logprobs = logits_of(runner, TOKENS).log_softmax(1)
    assert (logprobs - reference_logprobs(folder, TOKENS)).abs().max() < 2e-4


def test_a_missing_tensor_is_not_made_up(tmp_path):
    path = write_model(tmp_path, "gpt2") / "model.safetensors"
    save_file({k: x.clone() for k, x in load_file(path).items() if "ln_f.bias" not in k}, path)
    with pytest.raises(StartupError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        load("portable", tmp_path)


REMOTE_CODE = """
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel

Path({witness!r}).touch()


class OwnConfig(GPT2Config):
    model_type = "own"


class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds is taken out again
    folder, witness = write_model(tmp_path / "model", "gpt2"), tmp_path / "witness"
    expected = logits_of(load("portable", folder), TOKENS)
    (folder / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load("portable", folder)
    assert not witness.exists()
    assert torch.equal(
        logits_of(load("portable", folder, trust_remote_code=True), TOKENS), expected
    )
    assert witness.exists()
    overridden = overlaid(folder, {"config.json": read_json(folder / "config.json") | {"a": 1}})
    assert logits_of(load("portable", overridden, trust_remote_code=True), TOKENS).equal(expected)


def test_the_real_gpt2_matches_transformers_and_reuses_a_prefix_exactly():
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    text = (
        "The lighthouse keeper counted the ships each night, and wrote their names in a red book."
    )
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    runner = load("cpu", folder)
    logits = logits_of(runner, tokens)
    assert (logits.log_softmax(1) - reference_logprobs(folder, tokens)).abs().max() < 0.02
    assert torch.equal(logits_after_reuse(runner, tokens, 17), logits[17:])
    assert runner.traits.context_length == 1024
