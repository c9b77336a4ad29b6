"""An adapter is computed whole, or refused with the reason."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import RequestError
from tests.adapters import write_adapter
from tests.architectures import write_model
from tests.checkpoints import write_llama, write_qwen2
from tests.worker.adapters.adapted import POOL, TOKENS, Adapted
from tests.worker.backends.stepping import load, logits_of
from tests.worker.models.proof import stand_in_for
from tests.worker.ranks.every_family import WRITERS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ROOT = "base_model.model."
QUERIES = f"{ROOT}model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_qwen2(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def runner(model):
    return load("cpu", model, max_loras=1, max_lora_rank=16, **POOL)


@pytest.fixture
def adapter(model, tmp_path):
    return write_adapter(model, tmp_path / "adapter")


def refusal(runner, folder):
    with pytest.raises(RequestError) as raised:
        runner.read_adapter(folder)
    assert raised.value.problem.status == 400
    return str(raised.value)


def change_tensors(folder, changes):
    """None removes one."""
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / WEIGHTS)
    return folder


def pair(module, num_outputs, num_inputs):
    down, up = torch.ones(8, num_inputs), torch.ones(num_outputs, 8)
    return {f"{ROOT}{module}.lora_A.weight": down, f"{ROOT}{module}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"use_dora": True}, "is DoRA"),
        ({"peft_type": "IA3"}, "of the kind 'IA3'"),
        ({"lora_bias": True}, "trained biases"),
        ({"trainable_token_indices": [5]}, "trained embeddings"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"use_qalora": True}, "variant of LoRA (use_qalora)"),
        ({"future_config": {"size": 1}}, "variant of LoRA (future_config)"),
        *(({"init_lora_weights": x}, x) for x in ("pissa_niter_4", "olora", "loftq", "corda")),
        ({"r": 4}, "gives rank 4"),
        ({"r": 0}, "damaged adapter_config.json"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"*.q_proj": 3}}, "no regular expression"),
        ({"rank_pattern": {r"(.|..?|[a-z.])+\d{9}": 8}}, "too long to match"),
        ({"rank": 17}, "the limit is 16; raise --max-lora-rank"),
    ],
)
def test_settings_that_are_not_computed_are_refused(runner, model, tmp_path, config, reason):
    assert reason in refusal(runner, write_adapter(model, tmp_path, **config))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "only one of the two matrices"),
        ({f"{QUERIES}.lora_A.weight": torch.full((8, 96), torch.nan)}, "not finite"),
        ({f"{QUERIES}.lora_A.weight": torch.empty(0)}, "matrices of [0]"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(8, 96, dtype=torch.int8)}, "not floats"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(8, 96, 1)}, "convolution"),
        ({f"{QUERIES}.lora_A.default.weight": torch.ones(8, 96)}, "twice"),
        ({f"{QUERIES}.lora_magnitude_vector": torch.ones(96)}, "no part of plain LoRA"),
        ({f"{QUERIES}.lora_B.bias": torch.ones(96)}, "no part of plain LoRA"),
        ({f"{QUERIES}.base_layer.bias": torch.ones(96)}, "(bias), which differs"),
        ({f"{ROOT}model.norm.weight": torch.ones(96)}, "(modules_to_save), which differs"),
        ({f"{ROOT}lm_head.base_layer.weight": torch.ones(515, 96)}, "which differs"),
        ({f"{ROOT}score.weight": torch.ones(2, 96)}, "its own score.weight"),
        ({f"{ROOT}model.embed_tokens.weight": torch.ones(520, 96)}, "added tokens"),
        (pair("lm_head", 520, 96), "added tokens"),
        (pair("model.layers.2.mlp.up_proj", 200, 96), "which the model lacks"),
        (pair("model.embed_tokens", 96, 515), "another kind of module"),
        (pair("language_model.model.layers.0.mlp.up_proj", 200, 96), "two updates"),
    ],
)
def test_no_tensor_is_passed_over(runner, adapter, changes, reason):
    assert reason in refusal(runner, change_tensors(adapter, changes))


def test_another_model_s_adapter_is_refused_with_that_model_s_name(runner, tmp_path):
    other = write_llama(tmp_path / "other")
    reason = refusal(runner, write_adapter(other, tmp_path, base_model_name_or_path="some/llama"))
    assert "k_proj to be [64, 96], where the model has [32, 96]; it names some/llama" in reason


def test_a_module_that_cannot_be_adapted_is_named(runner, adapter):
    change_tensors(adapter, pair("model.norm", 8, 8))
    assert "adapts model.norm, but only linear layers" in refusal(runner, adapter)


def test_an_expert_that_the_model_lacks_is_refused(tmp_path):
    model = write_model(tmp_path / "model", "deepseek_v3")
    runner = load("portable", model, max_loras=1, **POOL)
    adapter = write_adapter(model, tmp_path / "more")
    change_tensors(adapter, pair("model.layers.1.mlp.experts.99.up_proj", 8, 8))
    assert "experts.99.up_proj, which the model lacks" in refusal(runner, adapter)


@pytest.mark.slow
@pytest.mark.parametrize("modules", [r".*experts\.0.*", ".*kv_b_proj"])
def test_an_accelerator_refuses_experts_and_latents_and_takes_the_rest(tmp_path, modules):
    model = write_model(tmp_path / "model", "deepseek_v3")
    with stand_in_for("npu") as load_on_device:
        runner = load_on_device(model, dtype="float16", enforce_eager=True, max_loras=1, **POOL)
        runner.place_adapter(1, runner.read_adapter(write_adapter(model, tmp_path / "rest")))
    adapter = write_adapter(model, tmp_path / "refused", modules=modules)
    assert "on the cpu and portable backends" in refusal(runner, adapter)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (CONFIG, None, "has no adapter_config.json"),
        (WEIGHTS, None, "has no adapter_model.safetensors"),
        (CONFIG, b'{"r": 8', "damaged adapter_config.json"),
        (CONFIG, b"[]", "damaged adapter_config.json"),
        (CONFIG, b'{"lora_parameters": {}}', "no peft_type"),
        (WEIGHTS, b"", "damaged"),
        (WEIGHTS, b"\x02\0\0\0\0\0\0\0{}", "no LoRA tensors"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("new_embeddings.safetensors", b"", "adds tokens"),
    ],
)
def test_missing_and_damaged_files_are_refused(runner, adapter, name, content, reason):
    (adapter / name).unlink(missing_ok=True)
    if content is not None:
        (adapter / name).write_bytes(content)
    assert reason in refusal(runner, adapter)


def test_half_a_download_is_refused(runner, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-100])
    assert "damaged" in refusal(runner, adapter)


def test_a_pickle_s_code_is_never_run(runner, adapter):
    class Trap:
        def __reduce__(self):
            return (adapter / "sprung").touch, ()

    (adapter / WEIGHTS).unlink()
    torch.save({"trap": Trap()}, adapter / "adapter_model.bin")
    assert "holds more than tensors" in refusal(runner, adapter)
    assert not (adapter / "sprung").exists()


def as_pickle(folder):
    tensors = load_file(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    named = {
        x.replace(".weight", ".default.weight"): torch.nn.Parameter(y) for x, y in tensors.items()
    }
    torch.save(named, folder / "adapter_model.bin")


def saved_on_windows(folder):
    text = (folder / CONFIG).read_text().replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode("utf-16"))


def with_notes(folder):
    fields = json.loads((folder / CONFIG).read_text())
    fields |= {"init_lora_weights": "eva", "eva_config": {"rho": 2}, "trained_by": "a script"}
    (folder / CONFIG).write_text(json.dumps(fields), encoding="utf-8-sig")


def trained_beside_a_tower(folder):
    tensors = load_file(folder / WEIGHTS)
    renamed = {x.replace(".layers.", ".language_model.layers."): y for x, y in tensors.items()}
    save_file(renamed | pair("model.visual.blocks.0.attn.qkv", 9, 3), folder / WEIGHTS)


@pytest.mark.parametrize(
    "change", [as_pickle, saved_on_windows, with_notes, trained_beside_a_tower]
)
def test_another_form_of_an_adapter_gives_the_same_bits(runner, adapter, tmp_path, change):
    change(other := shutil.copytree(adapter, tmp_path / "other"))
    first, second = (logits_of(Adapted(runner, x), TOKENS) for x in (adapter, other))
    assert torch.equal(first, second)


def test_the_digest_follows_both_files_and_not_the_folder(runner, model, adapter, tmp_path):
    others = [{}, {"seed": 1}, {"lora_alpha": 3}]
    folders = [write_adapter(model, tmp_path / str(i), **x) for i, x in enumerate(others)]
    own, same, *different = (runner.read_adapter(x).digest for x in (adapter, *folders))
    assert own == same
    assert len({own, *different}) == 3


def test_a_tower_s_updates_are_handed_on_under_today_s_names(tmp_path):
    model = WRITERS["gemma3-tower"](tmp_path / "model")
    runner = load("portable", model, max_loras=1, takes_images=True, **POOL)
    adapter = write_adapter(model, tmp_path / "adapter", modules=r".*vision.*\.0\..*q_proj")
    down, up = (x for _, x in sorted(load_file(adapter / WEIGHTS).items()))
    old_name = "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    save_file(dict(zip(pair(old_name, 1, 1), (down, up), strict=True)), adapter / WEIGHTS)
    ((name, update),) = runner.read_adapter(adapter).tower_updates.items()
    assert name == "model.vision_tower.encoder.layers.0.self_attn.q_proj"
    assert [x.tolist() for x in update] == [down.tolist(), (2 * up).tolist()]

    assert "takes no images" in refusal(load("portable", model, max_loras=1, **POOL), adapter)
    change_tensors(adapter, pair(old_name, 7, 7))
    assert "does not fit this model" in refusal(runner, adapter)
