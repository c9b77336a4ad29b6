"""DistilBERT: BERT under other names, without token types."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from torch import Tensor

from stanchion_worker.models.families.bert import Bert


class DistilBert(Bert, frozen=True, kw_only=True):
    ALIASES: ClassVar[Mapping[str, str]] = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }
    RENAMES: ClassVar[Mapping[str, str]] = {
        r"^distilbert\.": "",
        r"^transformer\.": "encoder.",
        r"\.q_lin\.": ".self.query.",
        r"\.k_lin\.": ".self.key.",
        r"\.v_lin\.": ".self.value.",
        r"\.out_lin\.": ".output.dense.",
        r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
        r"\.ffn\.lin1\.": ".intermediate.dense.",
        r"\.ffn\.lin2\.": ".output.dense.",
        r"\.output_layer_norm\.": ".output.LayerNorm.",
        **Bert.RENAMES,
    }
    HEAD: ClassVar[tuple[str, str]] = "pre_classifier", "classifier"

    type_vocab_size: Literal[0] = 0

    def head_activation(self, x: Tensor) -> Tensor:
        return x.relu()
