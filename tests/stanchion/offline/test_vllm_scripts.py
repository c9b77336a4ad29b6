"""The calls of vLLM's examples for generating, on a real model."""

import json
import re
import subprocess
import sys
from functools import partial

import pydantic
import pytest
import transformers
from tqdm import tqdm

from stanchion import LLM, SamplingParams, TextPrompt, TokensPrompt
from stanchion.lora.request import LoRARequest
from stanchion.offline.transformers_tokenizer import build_tokenizer
from stanchion.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from stanchion_shared.wire.cards import ModelAssets
from tests.checkpoints import SMOLLM2, smollm2_folder
from tests.gateway.tool_templates import TEMPLATES
from tests.worker.checkpoint.gguf.tiny_gguf import smollm2_vocabulary, write_gguf

FRANCE = "The capital of France is"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=2)
PLAIN = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"


class Car(pydantic.BaseModel):
    is_fast: bool


@pytest.fixture(scope="module")
def llm():
    with LLM(model=SMOLLM2, kv_cache_memory="64MiB") as llm:
        yield llm


def text(outputs):
    [output] = outputs
    assert output.error is None
    return output.outputs[0].text


def test_every_form_of_a_prompt_gets_the_same_answer(llm):
    token_ids = llm.get_tokenizer().encode(FRANCE)
    prompts = [
        FRANCE,
        TextPrompt(prompt=FRANCE),
        TokensPrompt(prompt_token_ids=token_ids),
        TokensPrompt(prompt_token_ids=token_ids, prompt="as given", cache_salt="apart"),
    ]
    outputs = llm.generate(prompts=prompts, sampling_params=GREEDY)
    assert [output.outputs[0].text for output in outputs] == [" Paris."] * 4
    assert [output.prompt for output in outputs] == [FRANCE, FRANCE, None, "as given"]


@pytest.mark.parametrize(
    ("field", "kind"),
    [("structured_outputs", StructuredOutputsParams), ("guided_decoding", GuidedDecodingParams)],
)
def test_each_kind_of_constraint_holds(llm, field, kind):
    constraints = [
        kind(choice=["Lyon", "Nice"]),
        kind(regex=r"[a-z]{2}@[a-z]{2}\.fr"),
        kind(grammar='root ::= "SELECT " ("a" | "b")'),
        kind(json=Car.model_json_schema()),
        kind(json_object=True),
    ]
    params = [SamplingParams(**{field: each}, temperature=0, max_tokens=10) for each in constraints]
    outputs = llm.generate([FRANCE] * len(params), params)
    city, address, query, car, anything = (output.outputs[0].text for output in outputs)
    assert city in ("Lyon", "Nice")
    assert re.fullmatch(r"[a-z]{2}@[a-z]{2}\.fr", address)
    assert query in ("SELECT a", "SELECT b")
    assert json.loads(car) in ({"is_fast": True}, {"is_fast": False})
    assert anything.startswith("{")


def test_the_tokenizer_is_the_one_that_transformers_would_load(llm):
    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    assert isinstance(ours, transformers.PreTrainedTokenizerBase)
    assert ours is llm.get_tokenizer()
    texts = ["Größe 東京 1234 <|im_end|>\n\n", " x"]
    assert ours(texts, padding=True) == theirs(texts, padding=True)
    for name in ("eos_token_id", "bos_token_id", "pad_token_id", "chat_template", "vocab"):
        assert getattr(ours, name) == getattr(theirs, name)
    token_ids = ours.encode(texts[0])
    assert ours.decode(token_ids, skip_special_tokens=True) == "Größe 東京 1234 \n\n"


def test_a_prompt_from_the_tokenizers_template_is_that_of_chat(llm):
    write = llm.get_tokenizer().apply_chat_template
    [direct] = llm.generate(write(CHAT, tokenize=False, add_generation_prompt=True), GREEDY)
    [chatted] = llm.chat(CHAT, GREEDY, False)
    assert (direct.prompt, direct.outputs) == (chatted.prompt, chatted.outputs)


def test_a_gguf_file_gives_its_tokenizer_and_its_sampling_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    metadata = {"tokenizer.chat_template": PLAIN, "general.sampling.top_k": 7}
    write_gguf(path := tmp_path / "tiny.gguf", smollm2_vocabulary() | metadata)
    with LLM(path) as llm:
        [output] = llm.chat(CHAT, GREEDY)
    tokenizer, defaults = llm.get_tokenizer(), llm.get_default_sampling_params()
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == output.prompt_token_ids
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|im_end|>", 2)
    assert (repr(defaults.top_k), defaults.temperature, defaults.max_tokens) == ("7", 1.0, 16)


def test_an_end_token_that_only_the_models_config_names_is_found(llm):
    assets = ModelAssets(llm._assets.tokenizer_json, vocab_size=49152, eos_token_ids=(0,))
    tokenizer = build_tokenizer(llm._model.card, assets)
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|endoftext|>", None)


def test_transformers_is_not_imported_until_it_is_asked_for():
    code = "import sys; from stanchion import *; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_default_params_can_be_changed_and_used(llm):
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens = 0, 2
    assert text(llm.generate(FRANCE, params)) == " Paris."
    assert llm.get_default_sampling_params().max_tokens == 16


def test_a_template_given_to_one_call_is_for_that_call(llm):
    [given], [own] = (llm.chat(CHAT, GREEDY, chat_template=each) for each in (PLAIN, None))
    assert given.prompt == "Q: What is the capital of France?\nA:"
    assert own.prompt.startswith("<|im_start|>")
    with pytest.raises(ValueError, match="if that is a file, read it first"):
        llm.chat(CHAT, chat_template="template.jinja")
    with pytest.raises(ValueError, match=r"write <gh_stars>, .* LLM\(chat_template="):
        llm.chat(CHAT, chat_template=TEMPLATES["hermes"].replace("<tool_call>", "<gh_stars>"))


@pytest.mark.parametrize(
    "options",
    [{"truncate_prompt_tokens": 2}, {"truncation": True, "max_length": 2, "padding": False}],
)
def test_tokenization_kwargs_cut_a_prompt(llm, options):
    [output] = llm.generate(FRANCE, GREEDY, tokenization_kwargs=options)
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == " France is"


def test_arguments_that_cannot_change_an_answer_are_taken(llm, capsys):
    bar = partial(tqdm, desc="Capitals")
    others = {"lora_request": None, "priority": [3], "mm_processor_kwargs": {"fps": 1}}
    assert text(llm.generate(FRANCE, GREEDY, use_tqdm=bar, **others)) == " Paris."
    assert "Capitals: 100%" in capsys.readouterr().err


def test_the_others_are_refused_with_advice(llm):
    with pytest.raises(ValueError, match="enable_lora=True"):
        llm.chat(CHAT, lora_request=LoRARequest("sql", 1, "/adapters/sql"))
    with pytest.raises(ValueError, match="content as one string"):
        llm.chat(CHAT, chat_template_content_format="openai")
    with pytest.raises(ValueError, match=r"tokenization_kwargs\['padding'\] is not supported; use"):
        llm.generate(FRANCE, tokenization_kwargs={"padding": "max_length"})
    with pytest.raises(ValueError, match="a prompt is cut from its start"):
        llm.generate(FRANCE, tokenization_kwargs={"truncation_side": "right"})
    with pytest.raises(ValueError, match="prompt_embeds is not supported"):
        llm.generate({"prompt_embeds": [[0.5]]})
    with pytest.raises(ValueError, match=r'call generate\(\) or chat\(\), or .* runner="pooling"'):
        llm.embed(FRANCE)
    with pytest.raises(TypeError, match=r"LLM\.generate has no argument max_tokens"):
        llm.generate(FRANCE, max_tokens=2)
