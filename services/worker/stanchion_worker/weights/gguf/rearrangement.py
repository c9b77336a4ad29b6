"""Undoes what llama.cpp's converter does to the values, the order and the grouping of tensors."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.gguf.stored import Halves, Stored

Tensors = dict[str, Stored]  # by llama.cpp's names
Config = dict[str, Any]


def undo_conversion(architecture: str, tensors: Tensors, config: Config) -> None:
    for step in (_apply_second_scales, _unstack_experts, *_STEPS.get(architecture, [_split_qkv])):
        step(tensors, config)


def _in_layers(tensors: Tensors, pattern: str) -> Iterator[tuple[str, str, Stored]]:
    """The layer's prefix, the whole name and the tensor. `tensors` may be changed meanwhile."""
    matches = re.compile(rf"(blk\.\d+\.)(?:{pattern})").fullmatch
    for name, stored in list(tensors.items()):
        if match := matches(name):
            yield match[1], name, stored


def _indices(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def _split(tensors: Tensors, name: str, fused: str, **rows: Tensor | slice) -> None:
    stored = tensors.pop(name)
    tensors |= {name.replace(fused, part): stored.rows(index) for part, index in rows.items()}


def _check_rows(stored: Stored, count: int) -> None:
    stored.check_shape(count, *stored.shape[1:2])


def _apply_second_scales(tensors: Tensors, config: Config) -> None:
    """NVFP4 has one for each matrix. Gemma 4's family applies those of its experts' outputs."""
    for name, stored in list(tensors.items()):
        scale = name.removesuffix("weight") + "scale"
        is_a_gain = config.get("enable_moe_block") and scale.endswith("ffn_down_exps.scale")
        if stored.info.type == Type.NVFP4 and scale in tensors and not is_a_gain:
            tensors[scale].check_shape(math.prod(stored.shape[:-2]))
            tensors[name] = stored.scaled(tensors.pop(scale))


def _unstack_experts(tensors: Tensors, config: Config) -> None:
    """To names such as `blk.0.ffn_up.7.weight`, which the first files of Mixtral have."""
    count = config.get("num_experts", 0)
    for layer, name, stored in _in_layers(
        tensors, r"ffn_(gate|up|gate_up|down)_exps\.(weight|bias)"
    ):
        stem, kind = name.removeprefix(f"{layer}ffn_").split("_exps.")
        stored.check_shape(count, *(*stored.shape, 1, 1)[1 : 3 if kind == "weight" else 2])
        del tensors[name]
        for index in range(count):
            expert, half = stored.expert(index), stored.shape[1] // 2
            parts = {stem: expert}
            if stem == "gate_up":
                parts = {"gate": expert.rows(slice(half)), "up": expert.rows(slice(half, None))}
            tensors |= {f"{layer}ffn_{part}.{index}.{kind}": x for part, x in parts.items()}


def _split_qkv(tensors: Tensors, config: Config) -> None:
    """Of `--fuse-qkv`. A delta net has a tensor of that name too, but no `attn_output`."""
    for layer, name, stored in _in_layers(tensors, r"attn_qkv\.(weight|bias)"):
        if output := tensors.get(f"{layer}attn_output.weight"):
            queries = output.shape[-1] * (2 if config.get("attn_output_gate") else 1)
            middle = (stored.shape[0] + queries) // 2
            parts = slice(queries), slice(queries, middle), slice(middle, None)
            _split(tensors, name, "qkv", **dict(zip("qkv", parts, strict=True)))


def _pair_halves(tensors: Tensors, config: Config) -> None:
    """The converter makes neighbours of the rows that rope pairs."""
    for part, key in ("q", "num_attention_heads"), ("k", "num_key_value_heads"):
        heads, pairs = config[key], config["head_dim"] // 2
        for _, name, stored in _in_layers(tensors, rf"attn_{part}\.(weight|bias)"):
            _check_rows(stored, heads * pairs * 2)
            tensors[name] = stored.rows(_indices(heads, pairs, 2).mT.flatten())


def _subtract_one_from_norms(tensors: Tensors, config: Config) -> None:
    """The family adds it again, which gives the stored value exactly."""
    for name, stored in tensors.items():
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            tensors[name] = stored.computed(stored.shape, lambda weight: weight - 1)


def _restore_recurrences(tensors: Tensors, config: Config) -> None:
    for _, name, stored in _in_layers(tensors, r"ssm_a|ssm_d|ssm_norm\.weight"):
        change = (lambda rates: (-rates).log()) if name.endswith("ssm_a") else Tensor.flatten
        tensors[name] = stored.computed((math.prod(stored.shape),), change)
    for _, name, stored in _in_layers(tensors, r"(ssm_conv1d|shortconv\.conv)\.weight"):
        tensors[name] = replace(stored, shape=(*stored.shape[:-1], 1, *stored.shape[-1:]))
    for _, name, stored in _in_layers(tensors, r"ffn_gate_inp_shexp\.weight"):
        tensors[name] = stored.computed((1, math.prod(stored.shape)))


def _delta_net_sizes(config: Config) -> tuple[int, int, int, int]:
    """The groups, the heads in each, and the sizes of a key and of a value."""
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    return groups, heads // groups, config["linear_key_head_dim"], config["linear_value_head_dim"]


def _split_by_group(tensors: Tensors, config: Config) -> None:
    """Qwen3-Next's matrices take the form of Qwen3.5's. Early files have `ssm_in`."""
    groups, heads, key, value = _delta_net_sizes(config)
    for _, name, stored in _in_layers(tensors, r"ssm_ba\.weight"):
        _check_rows(stored, 2 * groups * heads)
        beta, alpha = (rows.flatten() for rows in _indices(groups, 2, heads).unbind(1))
        _split(tensors, name, "ssm_ba", ssm_beta=beta, ssm_alpha=alpha)
    for _, name, stored in _in_layers(tensors, r"ssm_in\.weight"):
        sizes = [key, key, heads * value, heads * value]
        _check_rows(stored, groups * sum(sizes))
        *qkv, gate = (
            rows.flatten() for rows in _indices(groups, sum(sizes)).split_with_sizes(sizes, 1)
        )
        _split(tensors, name, "ssm_in", attn_qkv=torch.cat(qkv), attn_gate=gate)


def _split_shared_inputs(tensors: Tensors, config: Config) -> None:
    groups, heads, _, value = _delta_net_sizes(config)
    for _, name, _ in _in_layers(tensors, r"attn_qkv_gate\.weight"):
        size = groups * heads * value
        _split(tensors, name, "qkv_gate", qkv=slice(-size), gate=slice(-size, None))
    for _, name, _ in _in_layers(tensors, r"ssm_beta_alpha\.weight"):
        size = groups * heads
        _split(tensors, name, "beta_alpha", beta=slice(size), alpha=slice(size, None))


def _group_value_heads(tensors: Tensors, config: Config) -> None:
    """The converter puts the first head of every group first, then the second ones."""
    groups, heads, key, value = _delta_net_sizes(config)
    if heads == 1:
        return
    scalars, values = (_indices(heads, groups, n).transpose(0, 1).flatten() for n in (1, value))
    channels = torch.cat([_indices(2 * groups * key), values + 2 * groups * key])
    for pattern, order in (
        (r"ssm_a|ssm_dt\.bias|ssm_(alpha|beta)\.weight", scalars),
        (r"attn_gate\.weight", values),
        (r"(attn_qkv|ssm_conv1d)\.weight", channels),
    ):
        for _, name, stored in _in_layers(tensors, pattern):
            _check_rows(stored, len(order))
            tensors[name] = stored.rows(order)
    for _, name, stored in _in_layers(tensors, r"ssm_out\.weight"):
        stored.check_shape(config["hidden_size"], len(values))
        tensors[name] = stored.columns(values)


def _take(tensors: Tensors, name: str, beside: Stored) -> Stored:
    if name not in tensors:
        name = re.sub(r"\.\d+\.(?=weight|bias)", "_exps.", name)
        raise StartupError(
            f"{beside.info.path} lacks the tensor {name}; download or convert the model again"
        )
    return tensors.pop(name)


def _join_gate_up(tensors: Tensors, config: Config) -> None:
    pairs = _in_layers(tensors, r"ffn_(gate|up)(_shexp|\.\d+)?\.(weight|bias)")
    for name, either in {name.replace("gate", "up"): x for _, name, x in pairs}.items():
        gate, up = (_take(tensors, name.replace("up", part), either) for part in ("gate", "up"))
        up.check_shape(*gate.shape)
        shape = 2 * up.shape[0], *up.shape[1:]
        tensors[name] = replace(up, shape=shape, matrix=partial(_halves, gate, up))


def _halves(gate: Stored, up: Stored) -> Halves:
    return Halves(gate.matrix(), up.matrix())


def _join_latent_halves(tensors: Tensors, config: Config) -> None:
    """Early files have `attn_kv_b`, later ones its halves by head, and some have both."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key, value = config["qk_nope_head_dim"], config["v_head_dim"]
    for layer, either in {
        at: x for at, _, x in _in_layers(tensors, r"attn_[kv]_b\.weight")
    }.items():
        keys, values = (_take(tensors, f"{layer}attn_{part}_b.weight", either) for part in "kv")
        if (whole := f"{layer}attn_kv_b.weight") not in tensors:
            keys.check_shape(heads, rank, key)
            values.check_shape(heads, value, rank)
            tensors[whole] = keys.computed((heads * (key + value), rank), partial(_by_head, values))


def _by_head(values: Stored, keys: Tensor) -> Tensor:
    return torch.cat([keys.mT, values.values()], dim=1)


_ROTATED = _split_qkv, _pair_halves
_GEMMA = _split_qkv, _subtract_one_from_norms
_RECURRENT = _split_qkv, _restore_recurrences
_GRANITE = *_ROTATED, _restore_recurrences, _join_gate_up
_QWEN35 = *_GEMMA, _split_shared_inputs, _group_value_heads, _restore_recurrences
_STEPS: dict[str, Sequence[Callable[[Tensors, Config], None]]] = {
    "deepseek2": [_join_latent_halves],
    "deepseek32": [_join_latent_halves],
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "granite": _GRANITE,
    "granitehybrid": _GRANITE,
    "granitemoe": _GRANITE,
    "lfm2": _RECURRENT,
    "lfm2moe": _RECURRENT,
    "llama": _ROTATED,
    "mistral3": _ROTATED,
    # Without rope, reordering queries and keys alike has changed nothing.
    "nemotron_h": _RECURRENT,
    "nemotron_h_moe": _RECURRENT,
    "phi3": [],
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3next": [*_GEMMA, _split_by_group, _restore_recurrences],
}
