"""The families whose towers are served, and the classes of transformers that prepare for each."""

from dataclasses import dataclass
from typing import Any, Literal

PROCESSOR_FILE, IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"

_COLOURS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    processor: str  # its module in `transformers.models`, and its class
    image_processor: str  # likewise: the one that uses Pillow
    options: tuple[str, ...]  # the keys of --mm-processor-kwargs that it heeds
    # What the tower is run on: each tile of the image, each crop, its patches, or all of it.
    inputs: Literal["tiles", "crops", "patches", "whole"]
    is_two_way: bool = False


def _smolvlm(image_processor: str) -> VisionFamily:
    # SmolVLM's own processor lays an image out alike, and needs further packages for videos.
    return VisionFamily(
        processor="idefics3.processing_idefics3:Idefics3Processor",
        image_processor=image_processor,
        options=("size", "do_resize", "do_image_splitting", *_COLOURS),
        inputs="tiles",
    )


_QWEN = VisionFamily(
    processor="qwen3_vl.processing_qwen3_vl:Qwen3VLProcessor",
    image_processor="qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    options=("size", "min_pixels", "max_pixels", *_COLOURS),
    inputs="patches",
)
_FAMILIES = {  # by the first of `architectures` in config.json
    "Gemma3ForConditionalGeneration": VisionFamily(
        processor="gemma3.processing_gemma3:Gemma3Processor",
        image_processor="gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
        options=(
            *("do_pan_and_scan", "pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops"),
            *("pan_and_scan_min_ratio_to_activate", *_COLOURS),
        ),
        inputs="crops",
        is_two_way=True,
    ),
    "Idefics3ForConditionalGeneration": _smolvlm(
        "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    ),
    "Mistral3ForConditionalGeneration": VisionFamily(
        processor="pixtral.processing_pixtral:PixtralProcessor",
        image_processor="pixtral.image_processing_pil_pixtral:PixtralImageProcessorPil",
        options=("size", *_COLOURS),
        inputs="whole",
    ),
    "Qwen3VLForConditionalGeneration": _QWEN,
    "Qwen3VLMoeForConditionalGeneration": _QWEN,
    "Qwen3_5ForConditionalGeneration": _QWEN,
    "Qwen3_5MoeForConditionalGeneration": _QWEN,
    "SmolVLMForConditionalGeneration": _smolvlm(
        "smolvlm.image_processing_pil_smolvlm:SmolVLMImageProcessorPil"
    ),
}


def vision_family(config: dict[str, Any]) -> VisionFamily | None:
    """Of config.json."""
    names = config.get("architectures")
    return _FAMILIES.get(str(names[0])) if isinstance(names, list) and names else None
