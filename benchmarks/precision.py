"""Measures how far the cpu backend, and transformers in bfloat16, are from float32.

python -m benchmarks.precision [MODEL ...] [--settings default quantization=int8 ...]

The exit status is 1 unless the default is closer than bfloat16 on every model and text, both in its
largest error and in perplexity. STANCHION_INSTRUCTION_SET chooses the kernels.
"""

import argparse
import codecs
import contextlib
import hashlib
import io
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, Self, get_args
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from tabulate import tabulate
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from stanchion_shared.errors import StartupError
from stanchion_shared.process.machine import available_cores
from stanchion_worker import _kernels
from stanchion_worker.checkpoint.model_files import locate
from stanchion_worker.runner import CacheType, Quantization, WeightType
from tests.worker.backends.stepping import load, logits_of

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
MAX_TOKENS = 2048
CHOICES = {"dtype": WeightType, "quantization": Quantization, "kv_cache_dtype": CacheType}
DEFAULT, BASELINE = "default", "transformers, bfloat16"
HEADERS = "Model", "Text", "Run", "Largest error", "Mean error", "Perplexity, %"


@dataclass(frozen=True)
class Distance:
    largest: float  # among the reference's top-5 logprobs
    mean: float
    perplexity: float  # its relative change

    @classmethod
    def between(cls, actual: Tensor, reference: Tensor) -> Self:
        """Both are [position, 6]: the logprobs of the reference's top 5, then of the next token."""
        errors = (actual - reference).double()
        top = errors[:, :-1].abs()
        return cls(top.max().item(), top.mean().item(), math.expm1(-errors[:-1, -1].mean().item()))

    def is_closer_than(self, other: Self) -> bool:
        return self.largest < other.largest and abs(self.perplexity) < abs(other.perplexity)


class Widened(torch.nn.Module):
    """Makes a weight float32 only while it is in use, which halves the reference's memory."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@torch.no_grad()
def run_transformers(folder: Path, tokens: list[int]) -> dict[str, Tensor]:
    """The six tokens that are compared at each position, and their logprobs in each type."""
    ids = torch.tensor(tokens)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, Widened(), unsafe=True)
    logits = model(ids[None], use_cache=False).logits[0]
    compared = torch.column_stack([logits.topk(5).indices, ids.roll(-1)])
    float32 = logprobs(logits, compared)
    del model, logits
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    bfloat16 = logprobs(model(ids[None], use_cache=False).logits[0], compared)
    return {"compared": compared, "float32": float32, "bfloat16": bfloat16}


def logprobs(logits: Tensor, compared: Tensor) -> Tensor:
    return logits.float().log_softmax(1).gather(1, compared)


def reference_for(folder: Path, tokens: list[int], store: Path | None) -> dict[str, Tensor]:
    if store is None:
        return run_transformers(folder, tokens)
    # The path of a model from the hub holds its commit.
    digest = hashlib.sha256(f"{folder.resolve()} {tokens}".encode()).hexdigest()
    file = store / f"{digest[:16]}.safetensors"
    if not file.exists():
        store.mkdir(parents=True, exist_ok=True)
        save_file(run_transformers(folder, tokens), file)
    return load_file(file)


def measure(
    folder: Path, texts: dict[str, str], arguments: argparse.Namespace
) -> Iterator[tuple[str, str, Distance]]:
    """Yields the text, the run and its distance. Only one model is in memory at a time."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = {name: tokenizer.encode(text).ids[:MAX_TOKENS] for name, text in texts.items()}
    references = {name: reference_for(folder, tokens[name], arguments.references) for name in texts}
    for name, reference in references.items():
        yield name, BASELINE, Distance.between(reference["bfloat16"], reference["float32"])
    as_neon_i8mm = patch.object(_kernels.Processor, "bfloat16_format", _kernels.Format.bfloat16_dot)
    for setting, options in arguments.settings:
        with as_neon_i8mm if arguments.as_neon_i8mm else contextlib.nullcontext():
            runner = load(
                "cpu", folder, num_threads=arguments.threads, kv_cache_bytes=2**30, **options
            )
        for name, reference in references.items():
            actual = logprobs(logits_of(runner, tokens[name]), reference["compared"])
            yield name, setting, Distance.between(actual, reference["float32"])
        del runner


def read_setting(setting: str) -> tuple[str, dict[str, Any]]:
    options = {}
    for part in [] if setting == DEFAULT else setting.split(","):
        name, _, value = part.partition("=")
        name = name.replace("-", "_")
        if name not in CHOICES or value not in get_args(CHOICES[name]):
            known = "; ".join(f"{key}={'|'.join(get_args(each))}" for key, each in CHOICES.items())
            raise argparse.ArgumentTypeError(f"{part!r} is none of {DEFAULT}; {known}")
        options[name] = value
    return setting, options


def zen_of_python() -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        import this  # it prints as it is imported
    return codecs.decode(this.s, "rot13")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the hub, or folders")
    parser.add_argument(
        "--settings",
        nargs="*",
        type=read_setting,
        default=[read_setting(DEFAULT)],
        help="one for each run of the cpu backend, such as dtype=float32,kv-cache-dtype=fp8",
    )
    parser.add_argument("--texts", nargs="+", choices=["GPL", "Python"], default=["GPL", "Python"])
    parser.add_argument("--gpl-file", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--references", type=Path, help="a folder to keep transformers' results in")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument(
        "--as-neon-i8mm", action="store_true", help="round activations as that set does by default"
    )
    arguments = parser.parse_args(argv)
    if "GPL" in arguments.texts and not arguments.gpl_file.is_file():
        parser.error(f"there is no {arguments.gpl_file}; give the GNU GPL 3 with --gpl-file")
    readers = {"GPL": arguments.gpl_file.read_text, "Python": zen_of_python}
    texts = {name: readers[name]() for name in arguments.texts}

    distances = {}
    try:
        for model in arguments.models:
            results = measure(locate(model, None), texts, arguments)
            for text, run, distance in sorted(results, key=itemgetter(0)):
                distances[model, text, run] = distance
    except StartupError as error:
        parser.error(str(error))
    rows = [
        (Path(model).name, text, run, each.largest, each.mean, 100 * each.perplexity)
        for (model, text, run), each in distances.items()
    ]
    print(tabulate(rows, HEADERS, "github", floatfmt=("", "", "", ".4f", ".5f", "+.4f")))
    failures = [
        f"{model} on {text}"
        for (model, text, run), distance in distances.items()
        if run == DEFAULT and not distance.is_closer_than(distances[model, text, BASELINE])
    ]
    for failure in failures:
        print(f"The default is not closer than bfloat16 for {failure}.", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    disable_progress_bar()
    sys.exit(main())
