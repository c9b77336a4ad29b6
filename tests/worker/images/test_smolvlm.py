import pytest
import torch
from transformers import AutoProcessor

from stanchion_worker.checkpoint.model_files import locate
from tests.pictures import SMOLVLM, disc
from tests.worker.images.seeing import Seeing, reference_model


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_answer():
    folder, image = locate(SMOLVLM, None), disc("red", (640, 300))
    options = {"size": {"longest_edge": 1024}}  # two tiles and an overview
    model = Seeing(folder, mm_processor_kwargs=options, kv_cache_memory=2**25)
    before, after = "<|im_start|>User:", "Describe this image.<end_of_utterance>\nAssistant:"
    (tokens, _), _ = model.answer(model.rig(), [before, image, after], 24)

    processor = AutoProcessor.from_pretrained(folder)
    inputs = processor([[image]], [f"{before}<image>{after}"], return_tensors="pt", **options)
    with torch.inference_mode():
        (ids,) = reference_model(folder).generate(**inputs, max_new_tokens=24, do_sample=False)
    assert model.tokenize([before, image, after])[0] + tokens == ids.tolist()
    assert "red" in processor.decode(tokens)
