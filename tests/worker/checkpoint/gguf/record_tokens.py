"""Writes recorded_tokens.json: how llama.cpp splits some texts, with each kind of tokenizer.

    python -m tests.worker.checkpoint.gguf.record_tokens LLAMA_CPP_SOURCE LLAMA_SERVER

The vocabularies are those of llama.cpp's tests, less the tokens that these texts cannot use.
Llama 3's serves with every pre-tokenizer. It was run with the llama.cpp of llama-cpp-python 0.3.38.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
from tokenizers.pre_tokenizers import ByteLevel

from stanchion_worker.checkpoint.gguf.header import read_header
from stanchion_worker.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.harness.servers import free_port, wait_until
from tests.worker.checkpoint.gguf.tiny_gguf import tokenizer_keys, write_gguf

TEXTS = [
    "Hello, I'VE said it's 1234567 or 3.14!\n\n  def parseHTTPServer(x):\r\n\treturn a/b;\n// c",
    "   three spaces," + " " * 37 + 'many \n \n\n("quoted")... $x _y  ',
    "中文测试123日本語のテキスト。 한국어 Привет, мир! Straße Հայերեն नमस्ते 🚀\U0001f9ea",
    "<s>[x] a</s><|user|>\n b<|end|>\n<|turn>c<turn|>\n<|eot_id|> d",
]
# llama.cpp's own scanner for Kimi does not part words by their case, as Kimi's pattern does.
RULES = sorted(PRE_TOKENIZERS.keys() - {"kimi-k2"})


def trimmed(path):
    given = {k.removeprefix("tokenizer.ggml."): v for k, v in read_header(path).metadata.items()}
    text, is_bytes = " " + "\0 ".join(TEXTS), given["model"] == "gpt2"
    if is_bytes:
        text = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    else:
        text = (text + text.replace(">", "> ") + text.replace(">\n ", "> ")).replace(" ", "\u2581")
    kept = [
        i
        for i, token in enumerate(given["tokens"])
        if token in text
        or i in (given["bos_token_id"], given["eos_token_id"], given.get("unknown_token_id"))
        or given["token_type"][i] == 6
        or (is_bytes and len(token) == 1)
        or token in ("<|endoftext|>", "<|tool_response>")  # which llama.cpp looks for
    ]
    keys = {key: given[key] for key in ("model", "add_space_prefix") if key in given}
    for key in given.keys() & {"tokens", "token_type", "scores"}:
        keys[key] = [given[key][i] for i in kept]
    for key in given.keys() & {"bos_token_id", "eos_token_id", "unknown_token_id"}:
        keys[key] = kept.index(given[key])
    if "merges" in given:
        tokens = set(keys["tokens"])
        keys["merges"] = [each for each in given["merges"] if each.replace(" ", "") in tokens]
    return keys


def tokenize(server, metadata):
    with tempfile.TemporaryDirectory() as folder, httpx.Client(trust_env=False) as http:
        [path], port = write_gguf(Path(folder, "model.gguf"), metadata), free_port()
        command = [server, "-m", path, "--port", str(port), "-t", "1", "--no-warmup"]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

        def is_up():
            with suppress(httpx.TransportError):
                return http.get(f"http://127.0.0.1:{port}/health").is_success

        try:
            wait_until(is_up, "llama-server", 20)
            bodies = [{"content": text, "add_special": True} for text in TEXTS]
            url = f"http://127.0.0.1:{port}/tokenize"
            return [http.post(url, json=body).json()["tokens"] for body in bodies]
        finally:
            process.kill()
            process.wait()


def main(source, server):
    names = ("llama-bpe", "llama-spm", "phi-3", "gemma-4")
    vocabularies = {name: trimmed(Path(source, f"models/ggml-vocab-{name}.gguf")) for name in names}
    ids = {
        name: tokenize(server, tokenizer_keys(**vocabularies[name]) | {"general.name": name})
        for name in names[1:]
    }
    for rule in RULES:
        ids[rule] = tokenize(server, tokenizer_keys(**vocabularies["llama-bpe"], pre=rule))
    record = {"texts": TEXTS, "vocabularies": vocabularies, "ids": ids}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    Path(__file__).with_name("recorded_tokens.json").write_text(text + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
