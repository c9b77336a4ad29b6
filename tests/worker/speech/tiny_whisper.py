"""A Whisper with random weights and a window of a second, and what transformers makes of one."""

import json

import msgspec
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stanchion_shared.wire.speech import AudioWindow
from stanchion_worker.plan import Chunk, StepPlan

CONTROLS = (
    *("endoftext", "startoftranscript", "en", "de", "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)
IDS = {name: index for index, name in enumerate(CONTROLS, 256)}
FIRST_TIMESTAMP = IDS["notimestamps"] + 1
VOCAB_SIZE = FIRST_TIMESTAMP + 51
PROMPT = [IDS["startoftranscript"], IDS["en"], IDS["transcribe"]]
GENERATION = {
    "eos_token_id": IDS["endoftext"],
    "no_timestamps_token_id": IDS["notimestamps"],
    "suppress_tokens": [*range(0, 256, 7), IDS["startoftranscript"], IDS["startofprev"]],
    "begin_suppress_tokens": [220, IDS["endoftext"], FIRST_TIMESTAMP + 1],
    "max_initial_timestamp_index": 5,
    "is_multilingual": True,
}


def write_whisper(folder, dtype=torch.float32, **changes):
    """Its tokenizer leaves the timestamps out, as the first that were published do."""
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), IDS["endoftext"])
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "d_model": 64,
        "encoder_layers": 2,
        "encoder_attention_heads": 4,
        "encoder_ffn_dim": 160,
        "decoder_layers": 3,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 96,
        "max_source_positions": 50,
        "max_target_positions": 64,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(
        **special | sizes | changes, decoder_start_token_id=IDS["startoftranscript"]
    )
    model = transformers.WhisperForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        spread = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.1
        mean = float(name.endswith("norm.weight"))
        tensor.data.normal_(mean, spread, generator=generator)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: index for index, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def noise(num_samples, seed=0):
    """Its loudness swells, so that no two frames are alike."""
    values = np.random.default_rng(seed).normal(0, 4000, num_samples)
    return (values * np.sin(np.arange(num_samples) / 900 + seed)).astype(np.int16)


def window_of(samples, is_excerpt=False):
    return msgspec.msgpack.encode(AudioWindow(samples.tobytes(), is_excerpt))


def reference_features(samples, num_bins=80, seconds=30, **options):
    extract = transformers.WhisperFeatureExtractor(num_bins, chunk_length=seconds)
    given = extract(
        samples / np.float32(2**15), sampling_rate=16_000, return_tensors="pt", **options
    )
    return given.input_features


@torch.inference_mode()
def reference_logits(folder, samples, token_ids):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")
    features = reference_features(samples, model.config.num_mel_bins, seconds=1)
    return model(features, decoder_input_ids=torch.tensor([token_ids])).logits[0]


def logits_of(runner, samples, token_ids, chunk_size=64):
    """The window's blocks come first in the pool, and in reverse."""
    own, cross = runner.traits.groups
    num_heard = -(-cross.cross_length // cross.block_size)
    heard = list(range(num_heard))[::-1]
    table = [num_heard + index for index in range(len(token_ids) // own.block_size + 1)]
    runner.encode(window_of(samples), heard, lambda: None)
    rows = []
    for start in range(0, len(token_ids), chunk_size):
        ids = token_ids[start : start + chunk_size]
        chunk = Chunk(start, len(ids), table, (heard,))
        runner.forward(StepPlan(ids, [chunk], [], list(range(len(ids)))))
        rows.append(runner.logits.cpu().clone())
    return torch.cat(rows)
