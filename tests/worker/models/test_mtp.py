"""The multi-token prediction layer, driven by hand, against transformers' decoder layers."""

import shutil
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.models.loading import read_spec
from stanchion_worker.plan import Chunk, Draw, StepPlan
from stanchion_worker.ranks.link import terms_of
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.speculation.mtp import MtpProposer
from stanchion_worker.speculation.proposer import Progress, Question
from tests.architectures import with_tensors, write_model
from tests.worker.backends.hand_cache import Pool, Sequence
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.models.proof import TOLERANCE, stand_in_for
from tests.worker.models.tiny_mtp import FAMILIES, write_mtp
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.weights.gguf_fixtures.archives import GgufFile, converted
from tests.worker.weights.gguf_fixtures.convert_families import CASES, write_original
from tests.worker.weights.quantisers import write_quantised

TOKENS, DRAFT = random_tokens(52, vocab_size=90), [7, 80]
POOL = {"kv_cache_bytes": 2**23}
EXACT = POOL | {"dtype": "float32", "kv_cache_dtype": "float32", "loads_mtp": True}
slow = pytest.mark.slow


@dataclass(eq=False)
class Text:
    token_ids: list[int]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: write_mtp(tmp_path_factory.mktemp("mtp"), name))


def guessed_logprobs(runner):
    """As `TinyMtp.logprobs`, in spoilt blocks, behind another sequence and after a wrong draft."""
    pool, proposer = Pool(runner), MtpProposer(runner)
    texts = Text(TOKENS[::-1]), Text(TOKENS)
    sequences = [Sequence(pool) for _ in texts]
    for count, wrong in (13, []), (1, []), (14, []), (2, [3]), (12, []), (9, [4, 5, 6]):
        start = sequences[0].length
        token_ids = [x for text in texts for x in (*text.token_ids[start : start + count], *wrong)]
        chunks = [each.chunk(count, num_rejected=len(wrong)) for each in sequences]
        pool.step(token_ids, chunks, [0])
        proposer.observe(StepPlan(token_ids, chunks, [], [0]), [Progress(x, count) for x in texts])
    rows = []
    for depth, asked in enumerate([texts, texts[1:], texts[1:]]):
        draw, has_room = Draw(0, Sampling(temperature=0)), lambda _: True
        *_, sample = proposer.guess([Question(x, DRAFT[:depth], draw, has_room) for x in asked])
        rows.append(runner.logits[-1].float().log_softmax(0))
        assert sample.token_id == rows[-1].argmax()
    return torch.stack(rows)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_guesses_are_those_of_transformers_layers(tiny, name):
    model = tiny(name)
    expected = model.logprobs(TOKENS, DRAFT)
    for backend in "cpu", "portable":
        assert_close(guessed_logprobs(load(backend, model.folder, **EXACT)), expected)


@pytest.mark.parametrize("name", ["glm", *(pytest.param(x, marks=slow) for x in FAMILIES[::3])])
def test_ranks_guess_the_same(tiny, name):
    runner = ThreadedGroup("cpu", tiny(name).folder, 2, **EXACT)
    assert_close(guessed_logprobs(runner), tiny(name).logprobs(TOKENS, DRAFT))


@pytest.mark.parametrize(
    "name", [x if x == "qwen3-next" else pytest.param(x, marks=slow) for x in FAMILIES]
)
def test_stages_guess_with_the_bits_of_one_rank(tiny, name):
    folder = tiny(name).folder
    expected = guessed_logprobs(load("cpu", folder, **EXACT))
    stages = ThreadedGroup("cpu", folder, 3, num_stages=3, **EXACT)
    assert torch.equal(guessed_logprobs(stages), expected)
    all_ways = ThreadedGroup("cpu", folder, 4, num_stages=2, has_whole_experts=True, **EXACT)
    assert_close(guessed_logprobs(all_ways), expected)


@pytest.mark.parametrize("name", ["deepseek-v3", "glm"])
def test_transformers_own_mtp_reads_the_checkpoint_alike(tiny, name):
    """It has none for the other families. This checks the names and the order in the reference."""
    model = AutoModelForCausalLM.from_pretrained(tiny(name).folder, dtype=torch.float32)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\..*"]
    ids, positions = torch.tensor([TOKENS]), torch.arange(1, len(TOKENS))[None]
    with torch.inference_mode():
        hidden = model.model(ids[:, :-1]).last_hidden_state
        _, logits, _ = MtpModel.from_pretrained(model)(ids[:, 1:], hidden, None, positions, None)
    assert_close(logits[0].log_softmax(1), tiny(name).logprobs(TOKENS, []))


@slow
@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize("name", ["glm", "qwen3.5-tower-tied"])
def test_accelerators_guess_the_same(tiny, name, device):
    with stand_in_for(device) as load_on_device:
        options = {"dtype": "float16", "max_step_tokens": 32, "loads_mtp": True}
        actual = guessed_logprobs(load_on_device(tiny(name).folder, **POOL | options))
    assert (actual - tiny(name).logprobs(TOKENS, DRAFT)).abs().max() < 0.05


@pytest.mark.parametrize(
    ("name", "scheme", "only"),
    [
        ("deepseek-v3.2", "fp8-block", ""),
        pytest.param("glm", "awq", "", marks=slow),
        pytest.param("qwen3.5-moe", "nvfp4", "", marks=slow),
        pytest.param("qwen3-next", "gptq", "model.layers", marks=slow),  # the MTP layer is left out
    ],
)
def test_a_quantised_layer_guesses_as_its_twin(tiny, tmp_path, name, scheme, only):
    source = shutil.copytree(tiny(name).folder, tmp_path / "model")
    folder, twin = write_quantised(source, scheme, only=only)
    expected = guessed_logprobs(load("portable", twin, **EXACT))
    assert_close(guessed_logprobs(load("cpu", folder, **EXACT)), expected)


@pytest.mark.parametrize(
    "name",
    ["qwen3.5", *(pytest.param(x, marks=slow) for x in ("glm", "deepseek-v3.2", "qwen3-next"))],
)
def test_a_gguf_file_guesses_as_its_original(name, tmp_path):
    """Each gets a copy of its layer 1. llama.cpp's converter adds one to Qwen's norms."""
    file = GgufFile.read(converted(name, tmp_path))
    file.set("block_count", 4).set("nextn_predict_layers", 1)
    file.tensors |= {k.replace(".1.", ".3."): x for k, x in file.tensors.items() if "blk.1." in k}
    file.put("blk.3.nextn.shared_head_head.weight", np.zeros((1, 64)))
    noise, added = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)), {}
    for index, part in enumerate(["eh_proj", "enorm", "hnorm", "shared_head.norm"]):
        added[f"model.layers.3.{part}.weight"] = values = noise[index, :64] if index else noise / 8
        offset = bool(index) and name.startswith("qwen")
        file.put(f"blk.3.nextn.{part.replace('.', '_')}.weight", values + offset)

    def add(tensors):
        copied = ((key.partition("layers.1.")[2], x) for key, x in tensors.items())
        return tensors | added | {f"model.layers.3.{key}": x for key, x in copied if key}

    with torch.no_grad():
        original = with_tensors(write_original(tmp_path / "original", *CASES[name]), add)
    expected = guessed_logprobs(load("portable", original, **EXACT))
    assert_close(guessed_logprobs(load("cpu", file.folder(tmp_path / "gguf"), **EXACT)), expected)

    file.tensors["blk.3.nextn.eh_proj.weight"] = np.zeros((64, 128), np.float16), Type.F16
    options = RunnerOptions(folder=file.folder(tmp_path / "mixed"), loads_mtp=True)
    assert read_spec(options).weight_dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("deepseek-v3", None), pytest.param("qwen3.5-moe", "int4", marks=slow)],
)
def test_the_layer_changes_no_bit_of_the_model_nor_its_fingerprint(tiny, name, quantization):
    plain, guessing = (
        load("cpu", tiny(name).folder, **POOL, quantization=quantization, loads_mtp=x)
        for x in (False, True)
    )
    assert guessed_logprobs(guessing).isfinite().all()
    assert torch.equal(logits_of(plain, TOKENS), logits_of(guessing, TOKENS))
    assert plain.traits.arithmetic == guessing.traits.arithmetic


@pytest.mark.parametrize("name", ["glm", "qwen3.5-tower-tied"])
def test_the_layer_is_budgeted_only_if_wanted_and_has_no_tables_of_its_own(tiny, name):
    folder = tiny(name).folder
    plain, guessing = (read_spec(RunnerOptions(folder=folder, loads_mtp=x)) for x in (False, True))
    tensors = load_file(folder / "model.safetensors").items()
    own = [x for key, x in tensors if key.startswith(("mtp.", "model.layers.3.")) and x.ndim > 1]
    assert guessing.weight_bytes(2) - plain.weight_bytes(2) == sum(x.nbytes for x in own)
    assert guessing.layers == (*plain.layers, plain.layers[0])


def test_a_checkpoint_without_the_layer_is_refused(tmp_path):
    folder = write_model(tmp_path / "model", "deepseek_v3")
    for each in folder, GgufFile.read(converted("glm", tmp_path)).folder(tmp_path / "gguf"):
        with pytest.raises(StartupError, match="has no layer for multi-token prediction"):
            read_spec(RunnerOptions(folder=each, loads_mtp=True))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_family_without_such_layers_is_refused(tmp_path, model_type):
    with pytest.raises(StartupError, match="not supported in this model's family"):
        read_spec(RunnerOptions(folder=write_model(tmp_path, model_type), loads_mtp=True))


def test_hosts_must_agree_on_the_layer_but_on_no_other_method(tiny):
    folder = tiny("glm").folder
    plain, looking_up, guessing = (
        terms_of(WorkerSettings(model=str(folder), speculative_config=config), folder)
        for config in (None, {"method": "ngram"}, {"method": "glm4_moe_mtp"})
    )
    assert plain == looking_up != guessing


def test_hidden_rows_are_checked(tiny):
    plain, guessing = (load("portable", tiny("glm").folder, **POOL, loads_mtp=x) for x in (0, 1))
    with pytest.raises(StartupError, match="does not run multi-token prediction"):
        MtpProposer(plain)
    for runner, rows, message in (
        (plain, [0], "MTP layer, which is not loaded"),
        (guessing, [0, 1], "1 tokens need a hidden row each, got 2"),
        (guessing, [2], r"must be in \[0, 2\), got 2"),
        (guessing, [-1], r"must be in \[0, 2\), got -1"),
    ):
        logits_of(runner, TOKENS[:2])
        with pytest.raises(ValueError, match=message):
            runner.forward(StepPlan([1], [Chunk(0, 1, [0])], [], [], rows))
