"""Each family's tower and text part, through the engine."""

import functools

import pytest

from stanchion_worker.boot.proposers import load_proposer
from tests.architectures import with_tensors
from tests.pictures import FAMILIES, picture, write_vlm
from tests.worker.images.seeing import FLOAT32, Seeing, settings_for
from tests.worker.models.proof import stand_in_for
from tests.worker.ranks.threaded_group import ThreadedGroup

WIDE, TALL = picture(1, (90, 50)), picture(2, (33, 70))
ONE = ["Look at this: ", WIDE, " What is in it, and where?"]
TWO = [*ONE[:2], " And at this: ", TALL, " How do they differ?"]
QUICK = ("idefics3", "qwen3-vl", "gemma3", "mistral3")
ALL = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_vlm(tmp_path_factory.mktemp("vlm"), name))


@pytest.mark.parametrize("name", ALL)
def test_a_family_matches_transformers_cold_chunked_and_cached(folder_of, name):
    model = Seeing(folder_of(name), **FLOAT32)
    rig = model.rig()
    model.assert_as_transformers(ONE, model.answer(rig, ONE)[0])
    answer, num_cached = model.answer(rig, TWO)
    model.assert_as_transformers(TWO, answer)
    assert num_cached >= model.tokenize(ONE)[1][0].end or model.runner.traits.blocks_per_state
    assert model.answer(model.rig(step_tokens=19), TWO) == (answer, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_by_default_an_answer_is_close_and_has_the_same_bits_in_any_company(folder_of, name):
    alone, shared = Seeing(folder_of(name)), Seeing(folder_of(name), threads=2)
    expected, _ = alone.answer(alone.rig(), TWO)
    alone.assert_as_transformers(TWO, expected, tolerance=0.02)
    rig = shared.rig(step_tokens=40)
    asked = [shared.ask(rig, prompt) for prompt in (["No picture."], ["And ", TALL, "?"], TWO)]
    rig.finish()
    assert (rig.tokens(asked[-1]), rig.logprobs(asked[-1])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_on_the_portable_backend(folder_of, name):
    model = Seeing(folder_of(name), backend="portable", **FLOAT32)
    model.assert_as_transformers(TWO, model.answer(model.rig(step_tokens=50), TWO)[0])


@pytest.mark.slow
@pytest.mark.parametrize("num_stages", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_on_two_ranks_and_in_two_stages(folder_of, name, num_stages):
    model = Seeing(folder := folder_of(name), **FLOAT32)
    group = ThreadedGroup("cpu", folder, 2, num_stages=num_stages, takes_images=True, **FLOAT32)
    model.assert_as_transformers(TWO, model.answer(model.rig(50, runner=group), TWO)[0])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_the_text_part_is_close_on_an_accelerator(tmp_path, name, device):
    model = Seeing(folder := write_vlm(tmp_path, name), **FLOAT32)
    options = {"dtype": "float16", "max_step_tokens": 32, "enforce_eager": True}
    with stand_in_for(device) as load:
        runner = load(folder, takes_images=True, kv_cache_bytes=2**23, **options)
        answer, _ = model.answer(model.rig(32, runner=runner, speculates=False), ONE, 2)
    model.assert_as_transformers(ONE, answer, tolerance=0.05)


@pytest.mark.slow
def test_gemma_sees_each_crop_of_a_picture_on_its_own(folder_of):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    options |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
    model = Seeing(folder_of("gemma3"), mm_processor_kwargs=options, **FLOAT32)
    assert model.preprocessor.prepare(WIDE).layout.num_rows == 3 * 16
    model.assert_as_transformers(ONE, model.answer(model.rig(step_tokens=20), ONE)[0])


@pytest.mark.slow
def test_a_model_with_its_mtp_layer_takes_images(tmp_path):
    def with_layer(tensors):
        named = {key.rpartition("language_model.")[2]: x for key, x in tensors.items()}
        layer = {
            f"mtp.layers.0.{key.removeprefix('layers.1.')}": x
            for key, x in named.items()
            if key.startswith("layers.1.")
        }
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        layer |= {f"mtp.{name}.weight": named["norm.weight"] for name in norms}
        return tensors | layer | {"mtp.fc.weight": named["embed_tokens.weight"][:192].T}

    folder = with_tensors(write_vlm(tmp_path, "qwen3.5"), with_layer)
    fields = FLOAT32 | {"speculative_config": {"method": "mtp"}}
    model = Seeing(folder, **fields)
    assert model.runner.traits.has_mtp
    proposer = load_proposer(settings_for(folder, **fields), None, model.runner, model.assets)
    model.assert_as_transformers(TWO, model.answer(model.rig(50, proposer=proposer), TWO, 12)[0])
