"""Tiny decoders that embed, rerank and classify, in the layouts that they are published in."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, processors

from tests.architectures import with_config, with_tensors, write_model

QUERY_PROMPT = "Instruct: Find the passage that answers the question\nQuery:"
INSTRUCTION = "Find the passage that answers the question"
# As Qwen3-Reranker's: an instruction, both texts, and an answer that is about to begin.
PAIR_TEMPLATE = """\
{% macro said(role) %}{% for m in messages if m.role == role %}{{ m.content }}{% endfor %}\
{% endmacro %}
<|im_start|>system
Say yes if the document is what is wanted, and no if it is not.<|im_end|>
<|im_start|>user
<Instruct>: {{ said("system") or "Find anything" }}
<Query>: {{ said("query") }}
<Document>: {{ said("document") }}<|im_end|>
<|im_start|>assistant


"""

_SMALL: dict[str, Any] = {
    "hidden_size": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
_PACKAGES = {"LogitScore": "cross_encoder.modules.logit_score"}


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_stages(folder: Path, pooling: dict[str, Any] | None, *more: str) -> None:
    list_stages(folder, "Pooling", *more)
    if pooling is not None:
        write_json(folder / "Pooling/config.json", pooling)


def write_word_tokenizer(folder: Path) -> Path:
    """Token 7 is `w7`."""
    words = models.WordLevel({f"w{token_id}": token_id for token_id in range(64)}, "w0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def without_output_layer(folder: Path) -> Path:
    """As `AutoModel` saves it."""

    def bare(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix("model."): x for name, x in tensors.items() if "lm_head" not in name
        }

    return with_tensors(folder, bare)


def with_score_head(folder: Path, num_labels: int, **changes: Any) -> Path:
    config = json.loads((folder / "config.json").read_text())
    shape = num_labels, config["hidden_size"]
    head = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(0.1).bfloat16()
    with_tensors(
        folder,
        lambda all_: {n: x for n, x in all_.items() if "lm_head" not in n} | {"score.weight": head},
    )
    name = config["architectures"][0].replace("CausalLM", "SequenceClassification")
    labels = {index: f"kind {index}" for index in range(num_labels)}
    return with_config(folder, architectures=[name], id2label=labels, **changes)


def write_embedder(folder: Path) -> Path:
    """As Qwen3-Embedding: it calls itself causal, and its tokenizer ends each text with a token."""
    without_output_layer(write_model(folder, "qwen3", with_tokenizer=True, **_SMALL))
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    end = "<|endoftext|>"
    ending = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=False), ending]
    )
    tokenizer.save(path)
    write_stages(
        folder, {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True}, "Normalize"
    )
    prompts = {"query": QUERY_PROMPT, "document": ""}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    return folder


def write_reranker(folder: Path) -> Path:
    """As Qwen3-Reranker, with the files that sentence-transformers' CrossEncoder reads."""
    write_model(folder, "qwen3", with_tokenizer=True, **_SMALL)
    no, yes = map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, ("no", "yes"))
    list_stages(folder, "LogitScore")
    write_json(folder / "LogitScore/config.json", {"true_token_id": yes, "false_token_id": no})
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    call = {"method": "forward", "method_output_name": "logits"}
    text_settings = {
        "transformer_task": "text-generation",
        "modality_config": {"text": call, "message": call | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    write_json(folder / "sentence_bert_config.json", text_settings)
    model_settings = {
        "model_type": "CrossEncoder",
        "activation_fn": "torch.nn.modules.linear.Identity",
        "prompts": {"query": INSTRUCTION},
        "default_prompt_name": "query",
    }
    write_json(folder / "config_sentence_transformers.json", model_settings)
    return folder


def list_stages(folder: Path, *names: str) -> None:
    modules = [
        {
            "name": str(index),
            "type": f"sentence_transformers.{_PACKAGES.get(name, 'models')}.{name}",
            "path": name if index else "",
        }
        for index, name in enumerate(["Transformer", *names])
    ]
    write_json(folder / "modules.json", modules)
