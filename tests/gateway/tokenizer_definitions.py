"""Small tokenizers of the kinds that the real test model does not cover."""

import string

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from stanchion_shared.wire.cards import ModelAssets

PIPE = "\uff5c"
USER_TURN = f"<{PIPE}User{PIPE}>"


def sentencepiece_assets():
    """Like Mistral's, with a turn token that is not marked special, like DeepSeek's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, "▁h", "▁hi"]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    model = models.BPE(vocab, [("▁", "h"), ("▁h", "i")], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]", "[TOOL_CALLS]"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (USER_TURN, "<think>")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(4)  # as some checkpoints ship it
    return ModelAssets(
        tokenizer_json=tokenizer.to_str(),
        vocab_size=tokenizer.get_vocab_size() + 3,
        eos_token_ids=(2,),
        chat_templates={"default": "{% for m in messages %}[INST]{{ m.content }}</s>{% endfor %}"},
    )
