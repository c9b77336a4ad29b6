"""A script that takes the model's settings as flags of its own."""

import dataclasses

from stanchion import EngineArgs
from stanchion.offline.arguments import read_arguments
from stanchion.utils.argparse_utils import FlexibleArgumentParser
from stanchion.utils.print_utils import print_embeddings


def parse(*words):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="usual", runner="pooling")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--num_prompts", type=int)
    return parser.parse_args(words)


def test_only_what_the_script_or_its_user_gave_is_passed_on():
    expected = {"model": "usual", "runner": "pooling", "max_tokens": None, "num_prompts": None}
    assert vars(parse()) == expected


def test_flags_override_the_scripts_defaults_and_become_settings():
    args = parse("--model", "other", "--max_model_len=64", "--max_tokens", "5", "--num_prompts=2")
    assert (args.max_tokens, args.num_prompts) == (5, 2)
    given = dataclasses.asdict(EngineArgs.from_cli_args(args))
    settings = read_arguments(given.pop("model"), given)
    assert (settings.model, settings.max_model_len, settings.runner) == ("other", 64, "pooling")


def test_the_ways_to_split_a_model_have_vllms_names():
    given = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "enable_expert_parallel": True}
    assert read_arguments("m", given).model_dump(include=set(given)) == given


def test_a_vector_is_shown_by_its_start_and_its_length(capsys):
    print_embeddings([0.5] * 384)
    assert capsys.readouterr().out == f"Embeddings: [{'0.5000, ' * 4}...] (384 values)\n"
