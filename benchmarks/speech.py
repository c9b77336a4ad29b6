"""Compares a server with faster-whisper and transformers on eight files at once, in one run.

All take turns on the same files and cores, decode greedily, are told the language, and condition
no window on the one before. The server is timed through HTTP, with a new cache salt for each
request. The others are called directly, and faster-whisper counts with its best arrangement.
"""

import argparse
import difflib
import io
import re
import secrets
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from stanchion_shared.process.machine import available_cores
from tests.harness.stack import Stack
from tests.harness.whisper_reference import Reference
from tests.speech import RATE, audio_file, speak_for

NUM_FILES = 8
FLAGS = {
    "float32": ("--dtype", "float32", "--kv-cache-dtype", "float32"),
    "int8": ("--quantization", "int8"),
}
GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
MIN_AGREEMENT = 0.9


def at_once(transcribe, files):
    with ThreadPoolExecutor(len(files)) as clients:
        return list(clients.map(transcribe, files))


def ask_server(stack, file):
    fields = {"language": "en", "cache_salt": secrets.token_hex(8)}
    reply = stack.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)
    return reply.raise_for_status().json()["text"]


def ask_peer(model, is_long, file):
    segments, _ = model.transcribe(io.BytesIO(file), without_timestamps=not is_long, **GREEDY)
    return "".join(segment.text for segment in segments).strip()


def ask_batched_peer(model, files):
    """Its pipeline batches the clips of one recording, so the files are joined."""
    recordings = [decode_audio(io.BytesIO(file)) for file in files]
    edges = np.cumsum([0, *map(len, recordings)]) / RATE
    clips = [{"start": start, "end": end} for start, end in pairwise(edges)]
    segments, _ = BatchedInferencePipeline(model).transcribe(
        np.concatenate(recordings), clip_timestamps=clips, batch_size=len(files), **GREEDY
    )
    return [segment.text.strip() for segment in segments]


def peers(folder, precision, files, is_long):
    """Its batched pipeline would cut long files at pauses, which is another procedure."""
    cores, arrangements = available_cores(), {}
    for workers in (count for count in (1, 2, 4, 8) if count <= cores):
        threads = cores // workers
        model = WhisperModel(
            str(folder), "cpu", compute_type=precision, cpu_threads=threads, num_workers=workers
        )
        ask = partial(at_once, partial(ask_peer, model, is_long), files)
        arrangements[f"faster-whisper, {workers} workers of {threads} threads"] = ask
        if workers == 1 and not is_long:
            arrangements["faster-whisper, batched"] = partial(ask_batched_peer, model, files)
    return arrangements


def agreement(texts, others):
    """The share of words in common."""
    words = (re.findall(r"\w+", " ".join(each).lower()) for each in (texts, others))
    return difflib.SequenceMatcher(None, *words, autojunk=False).ratio()


def compare(contenders, audio_s, num_rounds):
    texts = {name: run() for name, run in contenders.items()}  # and warms each up
    times = {name: [] for name in contenders}
    for _ in range(num_rounds):
        for name, run in contenders.items():
            started_at = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started_at)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(times["ours"], times[name], strict=True))
        num_equal = sum(a == b for a, b in zip(texts["ours"], texts[name], strict=True))
        share = agreement(texts["ours"], texts[name])
        against = (
            f"; ours is {median / medians['ours']:.2f} times as fast (rounds: {ratios}); "
            f"{num_equal} equal texts, {share:.1%} of words"
        )
        print(f"  {name}: {audio_s / median:.1f} s of audio a second{against * (name != 'ours')}")
    best = min((name for name in medians if name.startswith("faster")), key=medians.get)
    print(f"  against the best, {best}: {medians[best] / medians['ours']:.2f} times", flush=True)
    return all(agreement(texts["ours"], each) >= MIN_AGREEMENT for each in texts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["openai/whisper-tiny", "openai/whisper-base"]
    )
    parser.add_argument("--precisions", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--seconds", nargs="+", type=int, default=[20, 60], help="of a file")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(available_cores())
    agreed = [
        measure(model, precision, arguments)
        for model in arguments.models
        for precision in arguments.precisions
    ]
    if not all(agreed):
        raise SystemExit(f"Some texts have under {MIN_AGREEMENT:.0%} of their words in common")


def measure(model, precision, arguments):
    agreed = []
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), model=model) as stack:
        converter = TransformersConverter(model, copy_files=["tokenizer.json"])
        converted = converter.convert(f"{folder}/converted")
        stack.serve("--device", "cpu", *FLAGS[precision])
        for seconds in arguments.seconds:
            recordings = [speak_for(seconds, first) for first in range(NUM_FILES)]
            files, is_long = (
                list(map(audio_file, recordings)),
                max(map(len, recordings)) > 30 * RATE,
            )
            contenders = {"ours": partial(at_once, partial(ask_server, stack), files)}
            contenders |= peers(converted, precision, files, is_long)
            if precision == "float32":
                batch = partial(Reference(model).texts, recordings, language="en")
                contenders["transformers, batched"] = batch
            audio_s = sum(map(len, recordings)) / RATE
            print(f"{model}, {precision}, {NUM_FILES} files of {audio_s / NUM_FILES:.0f} s")
            agreed.append(compare(contenders, audio_s, arguments.rounds))
    return all(agreed)


if __name__ == "__main__":
    main()
