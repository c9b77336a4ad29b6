"""One file for each family. They are listed by name, since importing one loads torch."""

DECODERS = {  # by the first of `architectures` in config.json
    "DeepseekV3ForCausalLM": f"{__name__}.deepseek_v3:DeepseekV3",
    "LlamaForCausalLM": f"{__name__}.llama:Llama",
    "MistralForCausalLM": f"{__name__}.mistral:Mistral",
    "Qwen2ForCausalLM": f"{__name__}.qwen:Qwen2",
    "Qwen3ForCausalLM": f"{__name__}.qwen:Qwen3",
    "Qwen3MoeForCausalLM": f"{__name__}.qwen:Qwen3Moe",
}
ENCODERS = {  # by `model_type`
    "bert": f"{__name__}.bert:Bert",
    "roberta": f"{__name__}.bert:Roberta",
    "xlm-roberta": f"{__name__}.bert:Roberta",
}
