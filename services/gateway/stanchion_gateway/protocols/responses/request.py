"""A request to /v1/responses, and its task."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import FieldNames, GenerationTask, Message
from stanchion_gateway.protocols.adapter import Endpoint, Generate
from stanchion_gateway.protocols.openai.constraints import Asked
from stanchion_gateway.protocols.openai.conversation import ChatOptions
from stanchion_gateway.protocols.openai.options import synonyms_with
from stanchion_gateway.protocols.responses.ids import not_found
from stanchion_gateway.protocols.responses.items import InputItem, read_items
from stanchion_gateway.protocols.responses.toolbox import Choice, OfferedTool, Toolbox
from stanchion_gateway.protocols.responses.writer import ResponsesWriter
from stanchion_gateway.protocols.shapes import (
    FAIL_FAST,
    PositiveCount,
    Schema,
    Shape,
    Texts,
    Unsupported,
    required,
)

_OF_CHAT = {k: v for k, v in ChatOptions.unsupported.items() if k not in ("instructions", "text")}
_NAMES = FieldNames(prompt="input", logprobs="top_logprobs")


class History(NamedTuple):
    """What a request names by id, as far as it was found."""

    earlier: Sequence[InputItem] | None = None  # up to the end of the previous response
    referenced: Mapping[str, InputItem] = {}


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Shape):
    format: TextFormat = TextFormat()
    verbosity: str = "medium"


class ReasoningOptions(Shape):
    effort: str | None = None


class ResponsesRequest(ChatOptions):
    """A chat's other fields, such as `seed` and `top_k`, work here too."""

    synonyms = synonyms_with("max_output_tokens", "max_completion_tokens", "max_tokens")
    unsupported = _OF_CHAT | {
        **dict.fromkeys(("system", "system_prompt"), "use instructions"),
        "conversation": "use previous_response_id",
        "function_call": Unsupported("use tool_choice", ("none", "auto")),
        "functions": "use tools",
        "messages": "use input",
        "n": Unsupported("use /v1/chat/completions", (1,)),
        "prompt": "prompts are not stored, so send the text in input",
        "prompt_logprobs": Unsupported("use /v1/chat/completions", counts_when_empty=True),
    }

    input: str | Annotated[list[InputItem], FAIL_FAST] | None = None
    previous_response_id: str = ""
    store: bool | None = Field(None, description="True is on disk, and absent is in memory.")
    background: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    include: Texts = Field([])
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Annotated[list[OfferedTool], FAIL_FAST] = Field([])
    tool_choice: Choice = "auto"
    metadata: Annotated[dict[str, str], FAIL_FAST] = Field({})

    @property
    def items(self) -> list[InputItem]:
        given = self.input
        return [InputItem(role="user", content=given)] if isinstance(given, str) else given or []

    def translate(self, max_depth: int) -> Generate:
        """Where nothing is kept, as in `stanchion batch`."""
        task, toolbox = self.task(max_depth, History())
        return Generate(task, partial(ResponsesWriter, self, toolbox))

    def task(self, max_depth: int, history: History) -> tuple[GenerationTask, Toolbox]:
        if self.background and self.store is False:
            raise bad_field("background", "keeps the response on disk, so store cannot be false")
        left_out = self._hints()
        toolbox = Toolbox(left_out)
        toolbox.add(self.tools, "tools")
        if self.text.verbosity != "medium":
            left_out.hint("text.verbosity")
        if self.context_management:
            left_out.hint("context_management")
        if not (messages := read_items(list(self._conversation(history)), toolbox, left_out)):
            required(self.input, "input")
            raise bad_field("input", "has no message; add one")
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        chat = self._chat(messages, toolbox.functions, toolbox.choice(self.tool_choice))
        if self.reasoning.effort is not None:
            _refuse_both("reasoning.effort", "reasoning_effort", self.reasoning_effort)
            chat = chat._replace(reasoning_effort=self.reasoning.effort)
        wants_logprobs = self.logprobs or "message.output_text.logprobs" in self.include
        task = self._task(
            max_depth,
            prompt=chat._replace(may_join_turns=True),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs or (0 if wants_logprobs else None),
            names=_NAMES._replace(of_tools=toolbox.fields),
            ignored=left_out.notes,
            images=left_out.images,
            drops_old_turns=self.truncation == "auto",
        )
        return task, toolbox

    def _conversation(self, history: History) -> Iterator[tuple[str, InputItem]]:
        if (previous := self.previous_response_id) and history.earlier is None:
            raise not_found("previous_response", previous, "previous_response_id")
        for index, item in enumerate(history.earlier or ()):
            yield f"previous_response_id[{index}]", item
        for index, item in enumerate(self.items):
            param = f"input[{index}]"
            if item.type != "item_reference":
                yield param, item
            elif (id_ := required(item.id, f"{param}.id")) in history.referenced:
                yield param, history.referenced[id_]
            else:
                raise not_found("item", id_, f"{param}.id")

    def _asked(self) -> Iterator[Asked]:
        form = self.text.format
        if form.type == "json_schema" or form.schema_ is not None:
            yield "text.format", "json_schema", required(form.schema_, "text.format.schema")
        elif form.type == "json_object":
            yield "text.format", "json_object", True
        if form.type != "text" or form.schema_ is not None:
            _refuse_both("text.format", "response_format", self.response_format)
        yield from super()._asked()


def _refuse_both(ours: str, other: str, others_value: object) -> None:
    if others_value is not None:
        raise bad_field(ours, f"and {other} mean the same; send only {ours}")


_ABOUT = "Goes on from `previous_response_id`, or takes the whole conversation in `input`."
ENDPOINT = Endpoint("responses", ["/v1/responses"], [ResponsesRequest], _ABOUT, in_batches=True)
