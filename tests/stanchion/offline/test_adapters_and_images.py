"""`lora_request` and pictures, on one tiny model that takes both."""

import io

import numpy as np
import pytest
from PIL import Image

from stanchion import LLM, SamplingParams
from stanchion.lora.request import LoRARequest
from tests.adapters import write_adapter
from tests.pictures import data_url, picture, saved, write_vlm

SCORED = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
PROMPT = "<|im_start|>user\n<image>What is this?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    lora = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
    with LLM(model, **lora, threads=1, kv_cache_memory="8MiB") as llm:
        yield llm


def scores(outputs):
    """A random model's text says little. These differ with any change to what it computes."""
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [output.outputs[0].cumulative_logprob for output in outputs]


def about(llm, *images, prompt=PROMPT):
    prompts = [{"prompt": prompt, "multi_modal_data": {"image": each}} for each in images]
    return llm.generate(prompts, SCORED)


def test_each_prompt_has_its_own_adapter(llm, model, tmp_path):
    a, b = (LoRARequest("x", 1, write_adapter(model, tmp_path / str(n), seed=n)) for n in (1, 2))
    alone = [scores(llm.generate("Hello", SCORED, lora_request=each))[0] for each in (a, None, b)]
    assert len(set(alone)) == 3
    assert scores(llm.generate(["Hello"] * 6, SCORED, lora_request=[a, None, b] * 2)) == alone * 2
    chat = [{"role": "user", "content": "Hello"}]
    [answer] = llm.chat(chat, SCORED, lora_request=a)
    assert scores([answer]) == scores(llm.generate(answer.prompt, SCORED, lora_request=a))


def test_a_folder_that_is_written_again_gives_the_new_weights(llm, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request, found = LoRARequest("tuned", 1, "tuned"), []
    for seed in (3, 4, 3):
        write_adapter(model, tmp_path / "tuned", seed=seed)
        found += scores(llm.generate("Hello", SCORED, lora_request=request))
    assert found[0] == found[2] != found[1]


def test_a_wrong_lora_request_is_the_programs_mistake(llm, model, tmp_path):
    too_large = LoRARequest("large", 1, write_adapter(model, tmp_path, rank=16))
    with pytest.raises(ValueError, match=r"lora_request 'large'.*rank"):
        llm.generate("Hello", lora_request=too_large)
    with pytest.raises(ValueError, match="2 prompts but 1 LoRARequest"):
        llm.generate(["a", "b"], lora_request=[too_large])
    with pytest.raises(TypeError, match="LoRARequest, or one for each prompt, got a str"):
        llm.generate("Hello", lora_request=str(tmp_path))
    with pytest.raises(ValueError, match="lora_path is required"):
        LoRARequest("name", 1)


def test_every_way_to_give_a_picture_gives_the_same_answer(llm):
    image, file = picture(1), saved(picture(1))
    *same, other = scores(about(llm, image, [image], np.asarray(image), file, picture(2)))
    parts = [
        {"type": "image_pil", "image_pil": image},
        {"type": "image_url", "image_url": {"url": data_url(file)}},
    ]
    question = {"type": "text", "text": "What is this?"}
    same += scores(llm.chat([[{"role": "user", "content": [x, question]}] for x in parts], SCORED))
    token_ids = llm.get_tokenizer().encode(PROMPT)
    tokens = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": image}}
    same += scores(llm.generate(tokens, SCORED))
    assert len(set(same)) == 1
    assert other != same[0]


def test_an_opened_photo_is_read_as_its_file_is(llm):
    rotation = Image.Exif()
    rotation[0x0112] = 6
    clear = picture().convert("RGBA")
    clear.putalpha(picture(1).convert("L"))
    files = [
        saved(picture(), "JPEG", exif=rotation),
        saved(picture().convert("CMYK"), "JPEG"),
        saved(picture().convert("L"), "JPEG"),
        saved(clear),
        saved(clear, "WEBP"),
        saved(picture().convert("P"), "GIF", transparency=0),
    ]
    opened = [Image.open(io.BytesIO(file)) for file in files]
    assert scores(about(llm, *opened)) == scores(about(llm, *files))


def test_pictures_fill_their_placeholders_in_order(llm):
    pairs = [picture(1), picture(2)], [picture(2), picture(1)]
    first, second = scores(about(llm, *pairs, prompt="<image> and <image>"))
    assert first != second


def test_a_bad_picture_fails_alone(llm):
    cut_short = Image.open(io.BytesIO(saved(picture(), "JPEG")[:900]))
    good, *bad = about(llm, picture(), b"PNG", cut_short, "cat.jpg", [picture()] * 2)
    assert good.error is None
    complaints = "another format", "not a usable picture", "got a str", "1 times, for 2 images"
    for output, complaint in zip(bad, complaints, strict=True):
        assert complaint in output.error.message
    with pytest.raises(ValueError, match=r"LLM\(mm_processor_kwargs"):
        llm.generate("Hello", mm_processor_kwargs={"max_pixels": 100})
