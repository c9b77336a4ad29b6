"""Two-way runs and rope's axes, against transformers' own masks and rotations."""

from dataclasses import replace

import pytest
import torch
from transformers import Gemma3TextConfig, Qwen3VLTextConfig
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model
from transformers.models.qwen3_vl import modeling_qwen3_vl

from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk, StepPlan, Window
from tests.worker.backends.cpu.sequences import geometry_of, portable, prepare

LENGTH, SIZE = 40, 16
HEAD = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=SIZE, rope_frequencies=())
QKV = torch.randn(3, LENGTH, SIZE, generator=torch.Generator().manual_seed(0))


def attended(spec, **fields):
    inputs = [torch.cat(list(QKV), dim=1)]
    run = prepare(portable(geometry_of(layers=(spec,))), lambda ops: ops.attention(0), inputs)
    return run(StepPlan(list(range(LENGTH)), [Chunk(0, LENGTH, [2, 0, 1], **fields)], [], []))


@pytest.mark.parametrize(
    ("kind", "window"), [("full_attention", None), ("sliding_attention", Window(6))]
)
def test_runs_are_seen_as_gemma_3_sees_them(kind, window):
    runs, image_ids = ((3, 7), (12, 30)), torch.full((1, LENGTH), -1)
    for index, (start, end) in enumerate(runs):
        image_ids[0, start:end] = index
    config = Gemma3TextConfig(sliding_window=6, attn_implementation="eager")
    masks = create_masks_for_vision_model(config, QKV[:1], None, None, None, image_ids)
    expected = (QKV[0] @ QKV[1].T * HEAD.scale + masks[kind][0, 0]).softmax(1) @ QKV[2]
    actual = attended(replace(HEAD, sees_ahead=True, window=window), two_way_runs=runs)
    torch.testing.assert_close(actual, expected)


def test_frequencies_turn_by_their_axes_as_qwen3_vls_do():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    config = Qwen3VLTextConfig(head_dim=SIZE, rope_parameters=rope)
    rotary = modeling_qwen3_vl.Qwen3VLTextRotaryEmbedding(config)
    places = tuple([p // 3 + p % n for p in range(LENGTH)] for n in (1, 4, 7))
    turns = rotary(QKV, torch.tensor(places)[:, None])
    queries, keys = modeling_qwen3_vl.apply_rotary_pos_emb(*QKV[:2, None, None], *turns)
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, QKV[2, None, None], is_causal=True
    )
    frequencies = tuple(rotary.inv_freq.tolist())
    spec = replace(HEAD, rope_frequencies=frequencies, rope_axes=(0, 1, 2, 0, 1, 2, 0, 0))
    torch.testing.assert_close(attended(spec, rope_places=places), expected[0, 0])
