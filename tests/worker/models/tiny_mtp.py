"""Tiny checkpoints with a multi-token prediction layer, and what transformers computes of them."""

import copy
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from tests.architectures import tiny_model, with_config, with_tensors, write_model
from tests.worker.models.families import tiny_experts, tiny_hybrids

_KNOWN = tiny_experts.VARIANTS | tiny_hybrids.FAMILIES | tiny_hybrids.VARIANTS
_KNOWN["deepseek-v3"] = "deepseek_v3", {}
FAMILIES = (
    *("deepseek-v3", "deepseek-v3.2", "glm"),
    *("qwen3.5-tower-tied", "qwen3.5-moe", "qwen3-next"),
)
# As in the publishers' index files. DeepSeek's and GLM's are within the layer after the last.
_NAMES = {"token": "enorm", "hidden": "hnorm", "merge": "eh_proj", "last": "shared_head.norm"}
_QWEN_NAMES = {
    "token": "pre_fc_norm_embedding",
    "hidden": "pre_fc_norm_hidden",
    "merge": "fc",
    "last": "norm",
}
_MODEL = re.compile(r"^model\.(language_model\.)*")


@dataclass
class TinyMtp:
    folder: Path
    target: PreTrainedModel
    layer: PreTrainedModel  # a model of one layer, whose last norm is the MTP layer's
    parts: torch.nn.ModuleDict

    @torch.inference_mode()
    def logprobs(self, tokens, draft):
        """Of the guess that follows these tokens, and of one after each token of the draft."""
        hidden = self.target.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(draft) + 1):
            embedded = self.target.get_input_embeddings()(
                torch.tensor([tokens[1:] + draft[:count]])
            )
            both = self.parts["token"](embedded), self.parts["hidden"](hidden)
            result = self.layer(inputs_embeds=self.parts["merge"](torch.cat(both, dim=2)))
            hidden = torch.cat([hidden, result.last_hidden_state[:, -1:]], dim=1)
        return self.target.lm_head(hidden[0, len(tokens) - 1 :]).log_softmax(1)


@torch.no_grad()
def write_mtp(folder, name):
    """With a layer of random weights."""
    model_type, fields = _KNOWN[name]
    target = tiny_model(model_type, **fields)
    one_layer = {key: x for key, x in fields.items() if key != "wrapper"} | {"num_hidden_layers": 1}
    one_layer |= {"layer_types": ["full_attention"]} if _is_qwen(name) else {}
    one_layer |= {} if _is_qwen(name) else {"first_k_dense_replace": 0}
    donor = tiny_model(model_type, seed=1, **one_layer)
    for model, path in (target, folder), (donor, folder / "donor"):
        copy.deepcopy(model).bfloat16().save_pretrained(path)

    size, norm = donor.config.hidden_size, type(donor.model.norm)
    norms = {key: norm(size, eps=donor.config.rms_norm_eps) for key in ("token", "hidden")}
    parts = torch.nn.ModuleDict(norms | {"merge": torch.nn.Linear(2 * size, size, bias=False)})
    generator = torch.Generator().manual_seed(2)
    for weight in parts.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_((1 + noise / 3 if weight.ndim == 1 else noise / size**0.5).bfloat16())
    weights = {key: part.weight for key, part in parts.items()} | {"last": donor.model.norm.weight}
    _add_layer(folder, name, _layer_of(load_file(folder / "donor/model.safetensors"), 0), weights)
    shutil.rmtree(folder / "donor")
    return TinyMtp(folder, target, donor.model, parts)


def write_foreseeing_mtp(folder, name, **overrides):
    """Only layer 1 of the model has an effect, and the MTP layer does the same to the next token.

    It never sees the first token, so it is nearly always right, but only if its cache is.
    """
    model_type, fields = _KNOWN[name]
    write_model(folder, model_type, **fields | {"tie_word_embeddings": False} | overrides)

    def reduce(tensors):
        for key, x in tensors.items():
            if re.search(r"layers\.(?!1\.).*(o_proj|out_proj|down_proj)", key):
                x.zero_()
            elif "embed_tokens" in key:
                x.copy_(x.sign())  # which a norm leaves as it is
            elif re.search(r"layers\.1\..*(o_proj|down_proj)", key):
                x *= 4
        return tensors

    tensors = load_file(with_tensors(folder, reduce) / "model.safetensors")
    (last,) = (x for key, x in tensors.items() if _MODEL.sub("", key) == "norm.weight")
    neutral = torch.zeros_like(last) if _is_qwen(name) else torch.ones_like(last)
    merge = torch.eye(len(last), 2 * len(last))
    weights = {"token": neutral, "hidden": neutral, "merge": merge, "last": last}
    return _add_layer(folder, name, _layer_of(tensors, 1), weights)


def _add_layer(folder, name, layer, weights):
    if _is_qwen(name):
        root, inner, names = "mtp.", "mtp.layers.0.", _QWEN_NAMES
    else:
        count = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        root = inner = f"model.layers.{count}."
        names = _NAMES
        with_config(folder, num_nextn_predict_layers=1)
    added = {inner + key: x for key, x in layer.items()}
    added |= {f"{root}{names[key]}.weight": x.bfloat16() for key, x in weights.items()}
    return with_tensors(folder, lambda tensors: tensors | added)


def _layer_of(tensors, index):
    prefix, named = f"layers.{index}.", ((_MODEL.sub("", key), x) for key, x in tensors.items())
    return {key.removeprefix(prefix): x for key, x in named if key.startswith(prefix)}


def _is_qwen(name):
    return name.startswith("qwen")
