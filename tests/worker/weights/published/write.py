"""Writes the fixtures beside it, each by its format's own tool: `python write.py NAME...`.

A tool quantises a random Llama. A fixture keeps the settings, the tensors of `KEPT`, and digests of
what the tool's own code dequantises them to in float32. They were written in two environments:

- gptq-*: gptqmodel 4.2.5 with transformers 4.56.2.
- The others: llmcompressor 0.15.0, compressed-tensors 0.20.1, auto-round 0.16.1 and nvidia-modelopt
  0.47.0, with transformers 5.21.0.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

KEPT = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING_STEP = 97


def tensors_of(folder):
    """By module, and then by name."""
    modules = {}
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            module, _, own = name.rpartition(".")
            modules.setdefault(module, {})[own] = tensor
    return modules


def random_texts(count=8):
    tokens = torch.randint(1000, (count, 1, 64), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in tokens]


# Each writer saves a quantised copy of `source`, and returns the float32 matrices by module.


def by_llmcompressor(source, folder, **recipe):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(source)
    targets = {} if "config_groups" in recipe else {"targets": "Linear"}
    modifier = QuantizationModifier(**{"ignore": ["lm_head"]} | targets | recipe)
    oneshot(model=model, recipe=modifier, pipeline="datafree")
    model.save_pretrained(folder, save_compressed=True)
    stored, matrices = tensors_of(folder), {}
    for name, module in model.named_modules():
        if (scheme := getattr(module, "quantization_scheme", None)) and name in stored:
            own = {k: x.float() if x.is_floating_point() else x for k, x in stored[name].items()}
            if "nvfp4" in str(scheme.format):  # its `decompress` computes in bfloat16
                packed = own["weight_packed"]
                levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
                scales = {"scale": own["weight_scale"], "global_scale": own["weight_global_scale"]}
                matrices[name] = dequantize(levels, args=scheme.weights, **scales)
            else:
                compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
                matrices[name] = compressor.decompress(own, scheme)["weight"].float()
    return matrices


def by_auto_round(source, folder, layout, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **settings)
    with tempfile.TemporaryDirectory() as saved:
        rounder.quantize_and_save(saved, format=layout)
        shutil.copytree(next(Path(saved).rglob("config.json")).parent, folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing, matrices = config.get("packing_format", config["quant_method"]), {}
    for name, own in tensors_of(folder).items():
        if "qweight" not in own:
            continue
        bits, size = (rounder.layer_config[name][key] for key in ("bits", "group_size"))
        if "awq" in packing:
            scales = own["scales"].float()
            matrices[name] = dequantize_gemm(own["qweight"], own["qzeros"], scales, bits, size).T
            continue
        width, kind = len(own["qweight"]) * 32 // bits, qlinear_torch_zp
        kind = kind if "gptq" in packing else qlinear_torch
        layer = kind.QuantLinear(bits, size, width, own["scales"].shape[1], False)
        layer.qweight, layer.qzeros = own["qweight"], own["qzeros"]
        layer.scales = own["scales"].float()
        matrices[name] = layer(torch.eye(width)).T
    return matrices


def by_gptqmodel(source, folder, texts=None, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(texts or random_texts(), backend=BACKEND.TORCH)
    model.save(str(folder))
    stored, matrices = tensors_of(folder), {}
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = stored[name]["scales"].float()  # loading may round them
            matrices[name] = module.dequantize_weight().T
    return matrices


def by_transformers(source, folder, **settings):
    """Its quantiser insists on a GPU, but its conversions of a tensor do not."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    quantiser = SimpleNamespace(quantization_config=config)
    shutil.copytree(source, folder)
    tensors, matrices = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= Fp8Quantize(quantiser).convert({name: tensors[name]})
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            matrix = Fp8Dequantize(quantiser)._dequantize_one(tensors[name], scales, torch.float32)
            matrices[name.removesuffix(".weight")] = matrix
    save_file(tensors, folder / "model.safetensors")
    fields = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(fields | {"quantization_config": config.to_dict()})
    )
    return matrices


def by_modelopt(source, folder, preset):
    import modelopt.torch.quantization as quantisation
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    shapes = {name: x.weight.shape for name, x in model.named_modules() if hasattr(x, "weight")}
    text = random_texts(1)[0]
    quantisation.quantize(model, getattr(quantisation, preset), lambda model: model(**text))
    export_hf_checkpoint(model, export_dir=folder)
    matrices = {}
    for name, own in tensors_of(folder).items():
        if "weight_scale_2" in own:
            scales = {"scale": own["weight_scale"], "double_scale": own["weight_scale_2"]}
            stored = NVFP4QTensor(shapes[name], torch.float32, own["weight"])
            matrices[name] = stored.dequantize(block_sizes={-1: 16}, **scales)
        elif "weight_scale" in own:
            stored = FP8QTensor(shapes[name], torch.float32, own["weight"])
            matrices[name] = stored.dequantize(scale=own["weight_scale"])
    return matrices


def integers(bits, size=None, symmetric=True, targets=("Linear",)):
    grouping = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric} | grouping
    return {"targets": list(targets), "weights": weights}


def compressed(*groups):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return partial(by_llmcompressor, config_groups=named)


_FP8 = {"num_bits": 8, "type": "float"}
_WIDER_KEYS = {"k_proj": {"bits": 8, "group_size": 64}}
WRITERS = {
    "compressed-w4a16": compressed(integers(4, 32)),
    "compressed-w4a16-asymmetric": compressed(integers(4, 32, symmetric=False)),
    "compressed-w8a16": compressed(integers(8, 64)),
    "compressed-mixed": compressed(
        integers(8, symmetric=False, targets=["re:.*mlp.*proj"]),
        {"targets": ["re:.*self_attn.*proj"], "weights": _FP8 | {"strategy": "tensor"}},
    ),
    "compressed-fp8-channel": partial(by_llmcompressor, scheme="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(by_llmcompressor, scheme="FP8_BLOCK"),
    "compressed-mxfp4": partial(by_llmcompressor, scheme="MXFP4A16"),
    "compressed-nvfp4": partial(by_llmcompressor, scheme="NVFP4A16"),
    "auto-round-gptq": partial(
        by_auto_round, layout="auto_gptq", group_size=32, layer_config=_WIDER_KEYS
    ),
    "auto-round-awq": partial(by_auto_round, layout="auto_awq", group_size=32, sym=False),
    "auto-round-symmetric": partial(by_auto_round, layout="auto_round", group_size=-1),
    "auto-round-asymmetric": partial(
        by_auto_round, layout="auto_round", group_size=32, sym=False, layer_config=_WIDER_KEYS
    ),
    "gptq-ordered": partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq-8-bits-v2": partial(by_gptqmodel, bits=8, group_size=-1, sym=False, format="gptq_v2"),
    "fp8-block": partial(by_transformers, weight_block_size=(32, 64)),
    "fp8-ue8m0": partial(by_transformers, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "modelopt-fp8": partial(by_modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(by_modelopt, preset="NVFP4_DEFAULT_CFG"),
}


def write_source(folder, width, inner_size):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49_152,
        hidden_size=width,
        intermediate_size=inner_size,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    model = AutoModelForCausalLM.from_config(config)
    for module in KEPT:  # a row of one sign has a zero point of 0, which GPTQ's first format lowers
        model.get_submodule(module).weight.data[3].abs_()
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return folder


def describe(matrix):
    assert matrix.dtype == torch.float32
    values = (matrix.detach() + 0.0).contiguous()  # without negative zeros
    return {"shape": values.shape, "sha256": hashlib.sha256(values.numpy()).hexdigest()}


def write_fixture(name, scratch, fixture):
    # Blocks of 128 get a partial one on both sides.
    sizes = (160, 136) if name == "compressed-fp8-block" else (64, 128)
    matrices = WRITERS[name](write_source(scratch / "source", *sizes), saved := scratch / "saved")
    stored = tensors_of(saved)
    tensors = {f"{module}.{own}": x for module in KEPT for own, x in stored[module].items()}
    expected = {module: describe(matrices[module]) for module in KEPT}
    if name == "compressed-nvfp4":  # it divides by a scale, so a product can differ in the last bit
        for module in KEPT:
            expected[module]["sample"] = matrices[module].flatten()[::SAMPLING_STEP].tolist()
    settings = json.loads((saved / "config.json").read_text())["quantization_config"]
    settings.pop("meta", None)  # of how it was run
    save(fixture, tensors, settings, expected)


def write_gpt_oss(fixture):
    """Only a GPU can quantise it, but any bytes are valid codes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    tensors, expected = {}, {}
    for name, (num_rows, width) in {"gate_up_proj": (64, 64), "down_proj": (64, 32)}.items():
        blocks = torch.randint(256, (2, num_rows, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"experts.{name}_blocks": blocks, f"experts.{name}_scales": scales}
        stack = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        parts = (
            {"gate": stack[..., ::2], "up": stack[..., 1::2]} if "up" in name else {"down": stack}
        )
        expected |= {key: describe(x.mT) for key, x in parts.items()}
    save(fixture, tensors, {"quant_method": "mxfp4"}, expected)


def save(fixture, tensors, settings, expected):
    fixture.mkdir(exist_ok=True)
    save_file(tensors, fixture / "model.safetensors")
    (fixture / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "gpt-oss":
            write_gpt_oss(Path(__file__).parent / name)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write_fixture(name, Path(scratch), Path(__file__).parent / name)
