"""Checks the npu backend's calls against the operator schemas in a torch-npu wheel.

The wheel is only read. Each schema is declared to torch with the stand-in as its implementation,
so that torch's own dispatcher judges the names, positions and types of what the backend passes.
"""

import inspect
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from stanchion_worker.backends.builtin import choose_npu
from tests.checkpoints import write_llama
from tests.quantised import write_msmodelslim
from tests.worker.backends.accelerators import runtime_stand_in, scenarios, torch_npu_stand_in

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
STAND_INS = torch_npu_stand_in.OPERATIONS


def read_schemas(wheel):
    with zipfile.ZipFile(wheel) as archive:
        sections = yaml.safe_load(archive.read(SCHEMAS))
    return {entry["func"].partition("(")[0]: entry["func"] for entry in sections["custom"]}


def check_defaults(schema, stand_in):
    """What the backend leaves out must mean to the stand-in what it means to torch-npu."""
    arguments = {argument.name: argument for argument in schema.arguments}
    for name, parameter in inspect.signature(stand_in).parameters.items():
        assert name in arguments, f"{schema.name} has no argument {name}"
        if parameter.default is not parameter.empty:
            default = arguments[name].default_value
            assert parameter.default == default, f"{schema.name}: {name} defaults to {default}"


def with_dtypes(stand_in):
    """A schema declares a dtype as an int, so the dispatcher hands over torch's number for it."""

    def call(*args, **kwargs):
        if "output_dtype" in kwargs:
            kwargs["output_dtype"] = {5: torch.float16, 15: torch.bfloat16}[kwargs["output_dtype"]]
        return stand_in(*args, **kwargs)

    return call


def start_engine(folder):
    runner = scenarios.load_on(choose_npu, torch.device("cpu"), folder, kv_cache_bytes=2**22)
    assert "by torch" not in runner.traits.arithmetic, "a call was refused; see the warning"
    return scenarios.rig_for(runner)


def main(wheel):
    schemas, library = read_schemas(wheel), torch.library.Library("npu", "DEF")
    operators = {}
    for name, stand_in in STAND_INS.items():
        assert name in schemas, f"the wheel has no operator {name}"
        library.define(schemas[name])
        library.impl(name, with_dtypes(stand_in), "CPU")
        operators[name] = getattr(torch.ops.npu, name)
        check_defaults(operators[name].default._schema, stand_in)

    sys.modules["torch_npu"] = SimpleNamespace(__version__="schemas", **operators)
    runtime_stand_in.install(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as name:
        folder = write_llama(Path(name, "float"), dtype=torch.float16, head_dim=128)
        scenarios.chat_for_six_turns(start_engine(write_msmodelslim(folder, Path(name, "int8"))))
        rig = start_engine(folder)
        scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), 0.02)
    for name in STAND_INS:
        assert torch_npu_stand_in.calls[name], f"{name} was never called"
        print(f"{name}: {torch_npu_stand_in.calls[name]} calls fit {Path(wheel).name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
