import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.settings import WorkerSettings
from tests.stanchion.arguments.parsing import served

JSON = '{"name": "sql", "path": "a/b", "base_model_name": "m"}'


def modules(settings):
    again = WorkerSettings.model_validate_json(settings.for_child())
    assert again.lora_modules == settings.lora_modules
    return [(module.name, module.path) for module in settings.lora_modules]


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-modules sql=a/b chat=/x=1",
        "--lora-modules sql=a/b --lora-modules chat=/x=1",
        f"--lora-modules '{JSON}' chat=/x=1",
    ],
)
def test_adapters_are_read_in_vllms_forms(flags):
    [model] = served(f"m {flags}")[1]
    assert modules(model) == [("sql", "a/b"), ("chat", "/x=1")]


@pytest.mark.parametrize("value", ["sql=a/b", JSON, f"[{JSON}]", '["sql=a/b"]'])
def test_a_variable_holds_one_or_a_list(value, monkeypatch):
    monkeypatch.setenv("STANCHION_LORA_MODULES", value)
    assert modules(WorkerSettings(model="m")) == [("sql", "a/b")]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (["a/b"], "takes NAME=PATH"),
        (["sql="], "takes NAME=PATH"),
        (["{name"], "is not JSON"),
        (["a,b=c"], "without a comma"),
        (["a=b", "a=c"], "names 'a' twice"),
        (["m=b"], "as the model is called"),
    ],
)
def test_a_bad_value_names_its_fault(given, complaint):
    with pytest.raises(StartupError, match=complaint):
        WorkerSettings(model="m", lora_modules=given)


@pytest.mark.parametrize("flag", ["=image=4", ".image 4", """ '{"image": 4}'"""])
def test_a_limit_on_images_is_read_in_vllms_forms(flag):
    [model] = served(f"m --limit-mm-per-prompt{flag}")[1]
    assert model.limit_mm_per_prompt == {"image": 4}
