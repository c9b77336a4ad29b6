import re

import pytest

from stanchion_shared.errors import StartupError
from tests.stanchion.arguments.parsing import given, served

CLEAN = """\
model: a/model
served-model-name: [1.10, Größe]
port: 8123
api_key: 0123
max-model-len: 4k
enforce-eager: true
no-enable-prefix-caching: yes
trust-remote-code: false
allowed-origins: ["*"]
tp: 2
swap-space: 4
revision:
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"--config {path}"

    return write


def test_a_file_is_read_as_its_flags_would_be(config):
    flags = (
        "a/model --served-model-name 1.10 Größe --port 8123 --api-key 0123 --max-model-len 4k "
        "--enforce-eager --no-enable-prefix-caching --allowed-origins '*' -tp 2 "
        "--spec-method ngram --spec-tokens 3"
    )
    assert served(config(CLEAN))[0].model_dump() == served(flags)[0].model_dump()
    assert given(f"serve {config(CLEAN)}").ignored == ["--swap-space"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(config, encoding):
    saved = served(config(CLEAN.replace("\n", "  \r\n").encode(encoding)))
    assert saved == served(config(CLEAN))


def test_flags_win_over_the_file_and_the_file_over_variables(config, monkeypatch):
    monkeypatch.setenv("STANCHION_PORT", "1")
    monkeypatch.setenv("STANCHION_CONFIG", config(CLEAN).split()[1])
    settings, _ = served("other --api-key k --enable-prefix-caching -pp 2")
    assert (settings.model, settings.port, settings.num_ranks) == ("other", 8123, 4)
    assert [key.get_secret_value() for key in settings.api_key] == ["k"]
    assert settings.enable_prefix_caching


def test_flags_win_whichever_spelling_the_file_has(config):
    file = config("kv-cache-memory-bytes: 8G\ndp: 4\npp: 2\ntask: embed\nshutdown-timeout: 9")
    flags = "--kv-cache-memory 5 --workers 1 -tp 3 --convert none --drain-timeout 5"
    read, _ = served(f"m {file} {flags}")
    values = read.kv_cache_memory, read.workers, read.num_ranks, read.convert
    assert (*values, read.drain_timeout) == (5, 1, 6, "none", 5)


def test_flags_win_over_the_entries_that_they_apply_to(config):
    file = config("models: [{model: a, tp: 2}, {model: b, tp: 2, trust-remote-code: true}]")
    _, models = served(f"{file} -pp 2 --no-trust-remote-code")
    assert [(m.num_ranks, m.trust_remote_code) for m in models] == [
        (4, False),
        (2, False),
    ]


MODELS = """\
threads: 2
models:
  - model: chat
    max-model-len: 100
    dtype: float32
  - embedder
  - {model: reranker, task: score, threads: 1, enable-chunked-prefill: true}
"""


def test_each_listed_model_has_flags_of_its_own(config):
    _, models = served(config(MODELS))
    assert [(m.model, m.max_model_len, m.dtype, m.threads, m.runner) for m in models] == [
        ("chat", 100, "float32", 2, "auto"),
        ("embedder", None, "auto", 2, "auto"),
        ("reranker", None, "auto", 1, "pooling"),
    ]
    assert served(f"{config(MODELS)} --max-model-len 50")[1][0].max_model_len == 50
    assert [model.model for model in served(f"only {config(MODELS)}")[1]] == ["only"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 1", "did you mean --port?"),
        ("port: 1\nport: 2", "a name is repeated (line 2)"),
        ("max_model_len: 1\nmax-model-len: 2", "--max-model-len a second time"),
        ("api-key:", "api-key is blank"),
        ("api-key: []", "api-key is blank"),
        ("api-key: ''", "is empty"),
        ("enforce-eager: maybe", "must be true or false"),
        ("- port", "a line of `flag: value`"),
        ("port:1", "a line of `flag: value`"),
        ("a:\n\tb: secret", "(line 2)"),
        ("model: [a, b]", "list them as models"),
        ("models: a", "must be a list"),
        ("models: [{threads: 1}]", "needs a line of `model: NAME`"),
        ("model: a\nmodels: [b]", "both model and models"),
        ("models: [{model: a, port: 1}]", "--port is the whole server's"),
        ("middleware: [a.B]", "--middleware is not supported"),
        ("a: &a [*a]", "nested too deeply"),
        ("served-model-name: Größe".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(config, content, message):
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        served(config(content) if "models" in str(content) else f"m {config(content)}")
    assert "secret" not in str(refusal.value).rpartition("config.yaml")[2]
