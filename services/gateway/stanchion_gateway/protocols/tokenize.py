"""/tokenize and /detokenize, as vLLM has them."""

from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import FieldNames, PromptTask
from stanchion_gateway.protocols.adapter import Endpoint, Json, Tokenize
from stanchion_gateway.protocols.left_out import LeftOut
from stanchion_gateway.protocols.openai.conversation import Conversation
from stanchion_gateway.protocols.openai.options import ModelRequest
from stanchion_gateway.protocols.shapes import TokenIds


class _TokenizeRequest(ModelRequest):
    return_token_strs: bool = False

    def _write(self, model: Model, tokens: list[int]) -> Json:
        texts = list(map(model.codec.token_text, tokens)) if self.return_token_strs else None
        limit = model.card.max_sequence_tokens
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts}


class TokenizeTextRequest(_TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True

    def translate(self, max_depth: int) -> Tokenize:
        adds = self.add_special_tokens
        task = PromptTask(model=self.model, prompt=[self.prompt], add_special_tokens=adds)
        return Tokenize(task, self._write)


class TokenizeChatRequest(_TokenizeRequest, Conversation):
    def translate(self, max_depth: int) -> Tokenize:
        chat = self.chat(left_out := LeftOut())
        # A constraint shows in the prompt only beside tools that the model may choose.
        is_shown = chat.tools and chat.tool_choice.mode == "auto"
        task = PromptTask(
            model=self.model,
            prompt=chat,
            add_special_tokens=self.add_special_tokens,
            constraint=self.constraint(max_depth) if is_shown else None,
            names=self.field_names(),
            ignored=left_out.notes,
            images=left_out.images,
        )
        return Tokenize(task, self._write)


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds

    def translate(self, max_depth: int) -> Tokenize:
        task = PromptTask(model=self.model, prompt=[self.tokens], names=FieldNames("tokens"))
        return Tokenize(task, lambda model, tokens: {"prompt": model.codec.decode(tokens)})


_ABOUT = "The tokens that the model would be given for a chat or a prompt."
ENDPOINTS = (
    Endpoint("tokenize", ["/tokenize"], [TokenizeChatRequest, TokenizeTextRequest], _ABOUT),
    Endpoint("detokenize", ["/detokenize"], [DetokenizeRequest]),
)
