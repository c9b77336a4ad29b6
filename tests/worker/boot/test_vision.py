import json
import shutil

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.images import IMAGES
from stanchion_worker.boot import vision
from stanchion_worker.boot.vision import Vision
from stanchion_worker.images.preprocessor import Preprocessor
from tests.architectures import with_config, with_tensors
from tests.pictures import picture, write_vlm
from tests.worker.images.seeing import load, settings_for


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"), "qwen3-vl")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "vlm")


def why_only_text(folder, **fields):
    tower, _, card, _ = load(folder, **fields)
    assert (tower, card.images) == (None, None)
    assert IMAGES not in card.features
    return card.why_no_images


def test_the_card_tells_of_images_and_of_the_processor_s_settings(original):
    _, _, usual, _ = load(original)
    options = {"max_pixels": 1024}
    limits = {"image": {"count": 3, "width": 512}, "video": 0}
    _, _, card, _ = load(original, mm_processor_kwargs=options, limit_mm_per_prompt=limits)
    assert IMAGES in card.features
    assert (card.images.placeholder, card.images.max_per_prompt) == ("<|image_pad|>", 3)
    assert usual.assets_id != card.assets_id
    assert usual.fingerprint != card.fingerprint
    grids = [Preprocessor(original, x).prepare(picture()).layout.grid for x in ({}, options)]
    assert grids == [(5, 8), (3, 4)]


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt"),
        ({"backend": "fake"}, "--backend auto"),
    ],
)
def test_a_flag_that_leaves_images_out_is_named(original, fields, remedy):
    settings = settings_for(original, **fields)
    assert remedy in Vision(settings, original).why_no_images
    assert not vision.wants_images(settings, original)


def test_only_a_model_with_a_tower_is_told_of_other_families(folder):
    with_config(folder, architectures=["Llama4ForConditionalGeneration"])
    assert "not supported" in Vision(settings_for(folder), folder).why_no_images
    assert not Vision(settings_for(folder), with_config(folder, vision_config=None)).why_no_images


def test_text_is_served_without_pillow(original, monkeypatch):
    monkeypatch.setattr(vision, "find_spec", lambda _: None)
    assert "stanchion[images]" in why_only_text(original)


def test_text_is_served_without_a_usable_processor(folder):
    (path := folder / "preprocessor_config.json").write_text('{"size": "large"}')
    assert "processor cannot be used" in why_only_text(folder)
    path.unlink()
    assert "no preprocessor_config.json" in why_only_text(folder)


def test_text_is_served_without_the_tower_s_tensors(folder, caplog):
    with_tensors(folder, lambda tensors: {k: x for k, x in tensors.items() if "visual" not in k})
    assert why_only_text(folder) == "The vision tower cannot be loaded; see the worker's log"
    assert "lacks the tensor visual." in caplog.text


def test_a_start_that_lacks_memory_offers_to_leave_the_tower_out(original):
    with pytest.raises(StartupError, match="--language-model-only"):
        load(original, kv_cache_memory=2**50)


@pytest.mark.slow
def test_a_step_must_hold_an_image_whose_tokens_see_each_other(tmp_path):
    folder = write_vlm(tmp_path, "gemma3")
    assert "--max-num-batched-tokens" in why_only_text(folder, max_num_batched_tokens=15)
    assert load(folder, max_num_batched_tokens=16)[2].images.is_two_way


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mm_processor_kwargs": {"max_pixel": 5}}, "nothing reads max_pixel.*max_pixels"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "cannot take"),
        ({"mm_processor_kwargs": {"size": {"height": 64}}}, "got height"),
        ({"mm_processor_kwargs": {"image_mean": [1, 2]}}, "cannot take"),
        ({"limit_mm_per_prompt": {"images": 2}}, "got 'images'"),
        ({"limit_mm_per_prompt": {"image": -1}}, "got -1"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(original, fields, message):
    with pytest.raises(StartupError, match=message):
        load(original, **fields)


def test_the_processor_s_template_stands_beside_one_that_writes_no_images(folder):
    own = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(plain := "{{ messages[0].content }}")
    assert load(folder)[3].chat_templates == {"default": plain, "images": own}
    assert load(folder, language_model_only=True)[3].chat_templates == {"default": plain}
    (folder / "chat_template.json").write_text("")
    assert "chat_template.json is damaged" in load(folder)[2].why_no_images


def test_settings_for_videos_change_nothing(original):
    assert (
        load(original, mm_processor_kwargs={"fps": 2})[2].assets_id == load(original)[2].assets_id
    )


def test_a_processor_that_transformers_5_saved_in_one_file_is_the_same(folder):
    expected = Preprocessor(folder, {}).prepare(picture())
    of_images = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.unlink()
    nested = {"image_processor": of_images, "video_processor": {"fps": 2}}
    (folder / "processor_config.json").write_text(json.dumps(nested), encoding="utf-8-sig")
    assert Preprocessor(folder, {}).prepare(picture()) == expected
