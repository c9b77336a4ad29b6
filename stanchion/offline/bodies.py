"""A call's arguments as the bodies of requests, so that they mean just what they do over HTTP."""

import json
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, TypeVar

from stanchion.offline.vllm_only import refuse_if_set
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.protocols.shapes import Valid, validate
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import RequestError, bad_request

Body = dict[str, Any]
Params = TypeVar("Params")

PICTURES = "multi_modal_data"  # in a body, and no part of its JSON

# An answer that ignored one of these would look like a real one.
_UNREAD_PROMPT_KEYS = {
    "multi_modal_data": "only generate() takes images",
    "prompt_embeds": "a prompt is text or token ids",
    "encoder_prompt": "models with an encoder and a decoder are not served",
    "token_type_ids": "give a pair of texts to score()",
}
_TOKENIZATION_FIELDS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


def listed_prompts(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):  # a tensor's items are tensors, and not whole numbers
        prompts = prompts.tolist()
    listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    is_one = bool(listed) and all(isinstance(each, Integral) for each in listed)
    return [listed] if is_one else listed


def listed_chats(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise TypeError(
            'chat takes a list of messages, such as [{"role": "user", "content": "Hello"}], '
            f"got a {type(messages).__name__}."
        )
    listed = list(messages)
    return [listed] if listed and isinstance(listed[0], Mapping) else listed


def listed_pairs(data_1: Any, data_2: Any) -> list[tuple[Any, Any]]:
    firsts, seconds = listed_prompts(data_1), listed_prompts(data_2)
    if len(firsts) not in (1, len(seconds)):
        raise ValueError(
            f"There are {len(firsts)} queries but {len(seconds)} documents; give one query for "
            "all, or one for each."
        )
    return list(zip(firsts * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True))


def read_prompt(prompt: Any) -> tuple[Any, Body]:
    """Its text or token ids, and the fields that it adds to a request."""
    if not isinstance(prompt, Mapping):
        return prompt, {}
    for key, advice in _UNREAD_PROMPT_KEYS.items():
        refuse_if_set(key, prompt.get(key), advice)
    fields = {"cache_salt": prompt["cache_salt"]} if "cache_salt" in prompt else {}
    return prompt.get("prompt_token_ids", prompt.get("prompt")), fields


def read_generator_prompt(prompt: Any) -> Body:
    """Its pictures stay as they are, under `PICTURES`."""
    media = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if media is None:
        text, fields = read_prompt(prompt)
        return fields | {"prompt": text}
    if not isinstance(media, Mapping):
        raise TypeError('multi_modal_data must be a dict, such as {"image": picture}.')
    for kind in media.keys() - {"image"}:
        refuse_if_set(f"multi_modal_data[{kind!r}]", media[kind], 'a prompt takes only "image"')
    refuse_processor_kwargs(prompt)
    text, fields = read_prompt({**prompt, "multi_modal_data": None})
    return fields | {"prompt": text, PICTURES: media.get("image")}


def refuse_processor_kwargs(given: Mapping[str, Any]) -> None:
    advice = "give them as LLM(mm_processor_kwargs=...)"
    refuse_if_set("mm_processor_kwargs in a call", given.get("mm_processor_kwargs"), advice)


def pair_fields(query: Any, document: Any) -> Body:
    """Each text is in a list of its own, so that a list in its place is refused."""
    (first, of_first), (second, of_second) = read_prompt(query), read_prompt(document)
    return of_second | of_first | {"text_1": [first], "text_2": [second]}


def given(**fields: object) -> Body:
    return {name: value for name, value in fields.items() if value is not None}


def text_of(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def for_each_prompt(
    params: Any,
    kind: type[Params],
    num_prompts: int,
    read: Callable[[Params], Body],
) -> list[Body]:
    """`params` are one for all the prompts, or one for each. None stands for the defaults."""
    if isinstance(params, kind):
        return [read(params)] * num_prompts
    name = kind.__name__
    is_list = isinstance(params, Iterable) and not isinstance(params, str | Mapping)
    listed = list(params) if is_list else [params]
    if wrong := [each for each in listed if not isinstance(each, kind | None)]:
        raise TypeError(
            f"The parameters must be a {name}, or one for each prompt, got a "
            f"{type(wrong[0]).__name__}."
        )
    if len(listed) != num_prompts:
        raise ValueError(
            f"There are {num_prompts} prompts but {len(listed)} {name}; give one for all, or one "
            "for each."
        )
    return [read(each or kind()) for each in listed]


def tokenization_fields(options: Mapping[str, Any] | None) -> Body:
    """For `tokenization_kwargs`, which mixes vLLM's names with those of transformers."""
    rest = given(**options or {})
    body = {name: rest.pop(name) for name in _TOKENIZATION_FIELDS if name in rest}
    if rest.get("truncation") in (True, "longest_first"):
        body["truncate_prompt_tokens"] = rest.pop("max_length", -1)
        del rest["truncation"]
    for name, value in rest.items():
        if name != "needs_detokenization" and value not in ("do_not_pad", "do_not_truncate"):
            advice = f"use {', '.join(_TOKENIZATION_FIELDS)}, or truncation=True with max_length"
            refuse_if_set(f"tokenization_kwargs[{name!r}]", value, advice)
    return body


def checked(shape: type[Valid], body: Body) -> Valid:
    """For what all the prompts of a call share, where a mistake is the program's."""
    try:
        return validate(shape, body)
    except RequestError as error:
        raise ValueError(error.problem.message) from None


def as_received(body: Body, settings: GatewaySettings) -> Any:
    """By way of JSON, and within the server's limits on that."""
    depth, num_values = settings.max_json_depth, settings.max_json_values
    return parse_json(as_json(body), max_depth=depth, max_values=num_values)


def as_json(value: object, *, sort_keys: bool = False) -> str:
    try:
        return json.dumps(value, sort_keys=sort_keys, default=_as_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_request(f"The request cannot be read: {error}.") from None


def _as_plain(value: Any) -> Any:
    """Arrays and numbers of numpy and torch are common in a notebook."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.tolist()


def require_one_prompt(prompt: object, param: str) -> None:
    """The routes would take a list of texts for several prompts."""
    is_token_ids = isinstance(prompt, list) and all(type(each) is int for each in prompt)
    if not (isinstance(prompt, str) or is_token_ids):
        raise bad_request("A prompt must be a string or a list of token ids.", param=param)
