"""Pictures drawn in code, and tiny random checkpoints that take them, with real tokenizers."""

import base64
import io
import json
import random

import tokenizers
from PIL import Image, ImageDraw

from tests.architectures import write_model
from tests.checkpoints import smollm2_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 16}
_QWEN_TOWER |= {"out_hidden_size": 96}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed=0, size=(96, 64)):
    """Shapes on a pale ground. Each seed gives another."""
    rng = random.Random(seed)
    image = Image.new("RGB", size, tuple(rng.randrange(200, 256) for _ in range(3)))
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 3:
        (left, right), (top, bottom) = (sorted(rng.choices(range(x), k=2)) for x in size)
        shape((left, top, right, bottom), fill=tuple(rng.randrange(256) for _ in range(3)))
    return image


def disc(colour="red", size=(640, 480)):
    """One that a real model can describe."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    ImageDraw.Draw(image).circle((width / 2, height / 2), min(size) / 3, fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _smolvlm(model_type, name):
    """A picture is at most four tiles and an overview, of 16 tokens each."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    return {
        "text": ("llama", {}),
        "config": {"model_type": model_type, "vision_config": _SIGLIP, "scale_factor": 2},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", *tiles],
        "written": "<image>",
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 16},
        "images": {"image_processor_type": f"{name}ImageProcessor"}
        | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    }


def _qwen(model_type, tower, section, **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section}
    return {
        "text": (f"{model_type}_text", text | {"rope_parameters": rope}),
        "config": {"model_type": model_type, "vision_config": _QWEN_TOWER | tower},
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
        | {"size": {"shortest_edge": 256, "longest_edge": 3072}},
    }


_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_GEMMA_ROLES = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
# In each, the first of the tokens is the one that a tower's rows replace.
FAMILIES = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
    "qwen3-vl": _qwen("qwen3_vl", {"deepstack_visual_indexes": [0, 1]}, [6, 5, 5]),
    "qwen3-vl-moe": _qwen(
        "qwen3_vl_moe", {"deepstack_visual_indexes": [0, 1, 2]}, [8, 4, 4], **_EXPERTS
    ),
    "qwen3.5": _qwen("qwen3_5", {}, [2, 1, 1], **_DELTA_NET),
    "qwen3.5-moe": _qwen(
        *("qwen3_5_moe", {}, [2, 1, 1]),
        **_DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 56},
    ),
    "gemma3": {
        "text": (
            "gemma3_text",
            {"sliding_window": 12}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        ),
        "config": {"model_type": "gemma3", "mm_tokens_per_image": 16}
        | {"vision_config": _SIGLIP | {"vision_use_head": False}},
        "tokens": list(_GEMMA_ROLES.values()),
        "roles": _GEMMA_ROLES | {"extra_special_tokens": _GEMMA_ROLES},
        "written": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "images": {"image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 32, "width": 32}},
    },
    "mistral3": {
        "text": ("mistral", {"sliding_window": None}),
        "config": {"model_type": "mistral3"}
        | {"vision_config": _SIGLIP | {"model_type": "pixtral", "hidden_act": "silu"}},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "written": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor"}
        | {"patch_size": 4, "spatial_merge_size": 2},
        "images": {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 4}
        | {"size": {"longest_edge": 56}},
    },
}


def write_vlm(folder, name="idefics3", **overrides):
    """With SmolLM2's tokenizer, and a ChatML template. `overrides` go into the text's config."""
    family, source = FAMILIES[name], smollm2_folder()
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens([*family["tokens"], "<end_of_utterance>"])
    key = "image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"
    config = family["config"] | {key: tokenizer.token_to_id(family["tokens"][0])}
    model_type, sizes = family["text"]
    sizes = sizes | {"vocab_size": tokenizer.get_vocab_size()} | overrides
    write_model(folder, model_type, wrapper=config, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"} | family.get("roles", {})
    files = {
        "tokenizer_config.json": roles | {"tokenizer_class": "TokenizersBackend"},
        "chat_template.json": {"chat_template": _TEMPLATE.replace("IMAGE", family["written"])},
        "preprocessor_config.json": family["images"] | _COLOURS,
        "processor_config.json": family.get("processor"),
    }
    for file_name, content in files.items():
        if content:
            (folder / file_name).write_text(json.dumps(content))
    return folder
