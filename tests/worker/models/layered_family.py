"""A family in Gemma's manner, as a contributor would add it, and its plain reference.

Local and global layers differ in their window, heads, scale and rope. The embedding is scaled,
each half of a layer ends in a norm, and the MLP's gate is a GELU.
"""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.families import DECODERS
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.sublayer import sublayer


class Layered(Llama, frozen=True, kw_only=True):
    kinds: list[dict[str, int]]  # of attention; the layers take them in turn

    @property
    def embedding_scale(self):
        return self.hidden_size**0.5

    def attention(self, scope, index):
        kind = self.kinds[index % len(self.kinds)]
        rope, scale = RopeParameters(rope_theta=kind["theta"]), kind["temperature"] ** -0.5
        spec = self.attention_spec(kind["size"], kind["window"], rope=rope, scale=scale)
        spec = replace(spec, num_heads=kind["heads"], num_kv_heads=kind["kv_heads"])
        return grouped_attention(scope, self, spec)

    def layer(self, scope, index):
        names = "input_layernorm", "output_norm", "post_attention_layernorm", "mlp_output_norm"
        norms = [self.norm(scope, name) for name in names]
        attend, output = self.attention(scope.child("self_attn"), index)
        feed_forward = self.feed_forward(scope.child("mlp"), index)
        return [
            sublayer(scope, norms[0], attend, output, after=norms[1]),
            sublayer(scope, norms[2], None, feed_forward, after=norms[3]),
        ]


LOCAL = {"heads": 4, "kv_heads": 2, "size": 32, "window": 20, "temperature": 50, "theta": 100}
GLOBAL = {"heads": 6, "kv_heads": 1, "size": 16, "window": 0, "temperature": 9, "theta": 10**6}
WIDTH, INNER = 48, 70


def install(monkeypatch):
    monkeypatch.setitem(DECODERS, "Layered", f"{__name__}:Layered")


def write(folder, kinds=(LOCAL, GLOBAL), num_layers=3):
    config = {
        "architectures": ["Layered"],
        "vocab_size": 515,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 1,
        "max_position_embeddings": 1024,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "kinds": kinds,
    }
    shapes = {"embed_tokens": (515, WIDTH), "norm": (WIDTH,)}
    for index in range(num_layers):
        kind = kinds[index % len(kinds)]
        queries, keys = kind["heads"] * kind["size"], kind["kv_heads"] * kind["size"]
        norms = "input_layernorm", "post_attention_layernorm", "output_norm", "mlp_output_norm"
        layer = dict.fromkeys(norms, (WIDTH,)) | {
            "self_attn.q_proj": (queries, WIDTH),
            "self_attn.k_proj": (keys, WIDTH),
            "self_attn.v_proj": (keys, WIDTH),
            "self_attn.o_proj": (WIDTH, queries),
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        tensors[f"model.{name}.weight"] = (noise + (len(shape) == 1)).half()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def reference_logits(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: x.float() for name, x in load_file(folder / "model.safetensors").items()}
    table = tensors["model.embed_tokens.weight"]
    hidden = table[tokens] * WIDTH**0.5
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        own = {name.removeprefix(prefix).removesuffix(".weight"): x for name, x in tensors.items()}
        hidden = _reference_layer(hidden, own, config["kinds"][index % len(config["kinds"])])
    return _norm(hidden, tensors["model.norm.weight"]) @ table.T


def _norm(x, weight):
    return functional.rms_norm(x, [WIDTH], weight, 1e-6)


def _reference_layer(hidden, weights, kind):
    size, positions = kind["size"], torch.arange(len(hidden))
    x = _norm(hidden, weights["input_layernorm"])
    queries, keys, values = (
        (x @ weights[f"self_attn.{letter}_proj"].T).view(len(x), -1, size).transpose(0, 1)
        for letter in "qkv"
    )
    turns = torch.exp(1j * positions[:, None] / kind["theta"] ** (torch.arange(0, size, 2) / size))
    queries, keys = (
        torch.view_as_real(torch.complex(*heads.chunk(2, -1)) * turns).flatten(2)
        for heads in (queries, keys)
    )
    ages = positions[:, None] - positions
    attended = functional.scaled_dot_product_attention(
        *(queries, keys, values),
        attn_mask=(ages >= 0) & (ages < (kind["window"] or len(x))),
        scale=kind["temperature"] ** -0.5,
        enable_gqa=True,
    )
    output = attended.transpose(0, 1).flatten(1) @ weights["self_attn.o_proj"].T
    hidden = hidden + _norm(output, weights["output_norm"])
    x = _norm(hidden, weights["post_attention_layernorm"])
    gates = functional.gelu(x @ weights["mlp.gate_proj"].T, approximate="tanh")
    output = (gates * (x @ weights["mlp.up_proj"].T)) @ weights["mlp.down_proj"].T
    return hidden + _norm(output, weights["mlp_output_norm"])
