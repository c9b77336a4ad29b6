"""Picks one model from the GGUF files of a repository or a folder, by a tag such as Q4_K_M."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf import parts

_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # in the order in which llama.cpp looks for them
_COMPANION = re.compile(r"mmproj|^(mtp|dflash|dspark|eagle3)-|^(?!.*q\d).*imatrix", re.I)
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)$", re.I)


def list_models(names: Iterable[str]) -> list[str]:
    """The first part of each. Of a model that is there both whole and split, the whole one."""
    paths = [PurePosixPath(name) for name in names if parts.has_suffix(name)]
    firsts = {
        str(parts.all_parts(path)[0])
        for path in paths
        if not _COMPANION.search(path.name) and not path.name.startswith(".")
    }
    by_stem = {parts.stem(name): name for name in sorted(firsts, key=len, reverse=True)}
    return sorted(by_stem.values())


def choose(source: str, models: list[str], tag: str | None) -> str:
    """Without a tag, as llama.cpp chooses. `source` is what the user calls their place."""
    if not models:
        raise StartupError(f"{source} has no GGUF model; leave out :{tag}, or check the name")
    for each in [tag] if tag else _USUAL_TAGS:
        if len(matches := _matches(models, each)) > 1:
            raise StartupError(
                f"{source} has several models in {each}; name one as {source}:FILE, with FILE "
                f"one of {', '.join(matches)}"
            )
        if matches:
            return matches[0]
    if tag:
        raise StartupError(f"{source} has no file in {tag}; {offer(source, models)}")
    return models[0]


def offer(source: str, models: list[str]) -> str:
    """Lists for each model its tag, or its file if the tag would not select it."""
    labels = []
    for model in models:
        tag = _TAG.search(parts.stem(model))
        labels.append(tag[0] if tag and _matches(models, tag[0]) == [model] else model)
    return f"name one as {source}:TAG, with TAG one of {', '.join(labels)}"


def _matches(models: list[str], tag: str) -> list[str]:
    """Those that the tag fits best."""
    if parts.has_suffix(tag):
        first = str(parts.all_parts(PurePosixPath(tag))[0]).lower()
        exact = [model for model in models if model.lower() == first]
        return exact or [model for model in models if model.lower().endswith(f"/{first}")]
    pattern = re.compile(rf"(?<![a-z0-9])(UD-)?{re.escape(tag)}(?=[-./]|$)", re.I)
    ranks = {}
    for model in models:
        stem = parts.stem(model)
        if found := list(pattern.finditer(stem)):
            # Unsloth's UD-Q4_K_XL is another mix than Q4_K_XL.
            ranks[model] = min((bool(each[1]), each.end() < len(stem)) for each in found)
    return [model for model, rank in ranks.items() if rank == min(ranks.values())]
