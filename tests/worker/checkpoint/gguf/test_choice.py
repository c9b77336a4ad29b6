import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.choice import choose, list_models

NAMES = [
    "README.md",
    "BF16/M-7B-BF16-00001-of-00002.gguf",
    "BF16/M-7B-BF16-00002-of-00002.gguf",
    "M-7B-IQ4_XS.gguf",
    "M-7B-Q2_K.gguf",
    "M-7B-Q2_K_L.gguf",
    "M-7B-Q4_0_4_4.gguf",
    "M-7B-Q4_K_M.gguf",
    "M-7B-Q4_K_XL.gguf",
    "M-7B-UD-Q4_K_XL.gguf",
    "M-7B-UD-Q6_K_XL.gguf",
    "M-7B-Q3_K_S-imatrix.gguf",
    "Q5_K_M/model-00001-of-00001.gguf",
    "m_7b_q8_0.gguf",
    "m_7b_q8_0-00001-of-00002.gguf",
    "m_7b_q8_0-00002-of-00002.gguf",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mtp-M-7B-Q4_K_M.gguf",
]


def chosen(tag, names=NAMES):
    return choose("maker/M", list_models(names), tag)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("q4_k_m", "M-7B-Q4_K_M.gguf"),
        ("Q2_K", "M-7B-Q2_K.gguf"),
        ("Q4_K_XL", "M-7B-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "M-7B-UD-Q4_K_XL.gguf"),
        ("Q6_K_XL", "M-7B-UD-Q6_K_XL.gguf"),
        ("Q3_K_S", "M-7B-Q3_K_S-imatrix.gguf"),
        ("Q5_K_M", "Q5_K_M/model-00001-of-00001.gguf"),
        ("Q8_0", "m_7b_q8_0.gguf"),
        ("bf16", "BF16/M-7B-BF16-00001-of-00002.gguf"),
        ("M-7B-BF16-00002-of-00002.gguf", "BF16/M-7B-BF16-00001-of-00002.gguf"),
    ],
)
def test_a_tag_selects_its_own_file(tag, name):
    assert chosen(tag) == name


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0", "Q4_XS", "F16", ".*", "imatrix_unsloth.gguf"])
def test_a_tag_that_is_absent_is_answered_with_tags_that_work(tag):
    with pytest.raises(StartupError, match=r"maker/M has no file in .* BF16, IQ4_XS,") as raised:
        chosen(tag)
    offered = str(raised.value).partition("one of ")[2].split(", ")
    assert [chosen(each) for each in offered] == list_models(NAMES)


@pytest.mark.parametrize("tag", ["Q4_K_M", None])
def test_a_tag_that_two_models_have_is_refused(tag):
    with pytest.raises(StartupError, match=r"several .* a-Q4_K_M.gguf, a-chat-Q4_K_M.gguf$"):
        chosen(tag, ["a-Q4_K_M.gguf", "a-chat-Q4_K_M.gguf"])


def test_without_a_tag_the_choice_is_llama_cpps():
    names = ["a-F16.gguf", "a-Q2_K.gguf", "a-Q8_0.gguf", "a-Q4_K_M.gguf"]
    assert [chosen(None, names[:count]) for count in (2, 3, 4)] == [names[0], *names[2:]]
