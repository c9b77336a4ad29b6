"""lm-evaluation-harness scores a task through the server as it does with the model in hand."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a fish"]),
    ("Two plus two equals", ["four", "nine", "seventeen and a half"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "東京"]),
    ("The opposite of hot is", ["cold", "warm", "größer"]),
    ("A week has seven", ["days", "years", "bicycles 🚲"]),
    ("Bees make", ["honey", "milk", "glass"]),
]


@pytest.fixture(scope="module")
def results(base_url, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = [json.dumps({"text": text, "options": options}) for text, options in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "questions.jsonl"), "cache_dir": str(folder)},
        "test_split": "train",
        "doc_to_text": "text",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "options",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{options[0]}}",
            "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    def evaluate(backend, **model_args):
        return lm_eval.simple_evaluate(
            backend,
            model_args,
            tasks=list(tasks),
            task_manager=TaskManager(include_path=str(folder), include_defaults=False),
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
        )

    served = evaluate("local-completions", model=model, base_url=f"{base_url}/completions")
    return served, evaluate("hf", pretrained=model, dtype="float32")


def answers(result, task):
    return [answer for sample in result["samples"][task] for answer in sample["filtered_resps"]]


def test_likelihoods_and_accuracy_match(results):
    served, local = (answers(result, "choose") for result in results)
    assert len(served) == 3 * len(QUESTIONS)
    assert [score for score, _ in served] == pytest.approx([score for score, _ in local], abs=0.02)
    assert [is_greedy for _, is_greedy in served] == [is_greedy for _, is_greedy in local]
    assert len({result["results"]["choose"]["acc,none"] for result in results}) == 1


def test_greedy_answers_match(results):
    served, local = (answers(result, "write") for result in results)
    assert len(served) == len(QUESTIONS)
    assert served == local
