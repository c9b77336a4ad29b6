"""Checks the npu backend's calls against a torch-npu wheel, which is read and not installed.

Each schema is declared to torch with the stand-in as its implementation, so that torch's own
dispatcher judges the names, positions and types of what the backend passes. The wheel's shape
functions then judge each call too, and the shapes and types of what the stand-in returns.
"""

import ast
import inspect
import math
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

from stanchion_worker.backends.builtin import choose_npu
from tests.architectures import write_model
from tests.checkpoints import write_llama
from tests.quantised import write_msmodelslim
from tests.worker.backends.accelerators import runtime_stand_in, scenarios, torch_npu_stand_in
from tests.worker.backends.accelerators.npu_parts import write_deepseek

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
SHAPES = "torch_npu/op_plugin/meta/_meta_registrations.py"
GRAPHS = "torch_npu/npu/graphs.py"
STAND_INS = torch_npu_stand_in.OPERATIONS
DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # by torch's numbers


def read_schemas(archive):
    sections = yaml.safe_load(archive.read(SCHEMAS))
    return {entry["func"].partition("(")[0]: entry["func"] for entry in sections["custom"]}


def read_shape_functions(archive):
    """By operation. The file's imports need CANN, and it would register them all with torch."""
    functions = {}

    def impl(library, name, *_):
        return lambda function: functions.setdefault(name, function)

    names = {"torch": torch, "math": math, "os": os, "impl": impl}
    names |= {name: MagicMock() for name in ("torch_npu", "ErrCode", "Library", "get_soc_version")}
    names |= {"ops_error": lambda _: "", "get_cann_version": lambda *_, **__: "9.0.0"}
    for node in ast.parse(archive.read(SHAPES)).body:
        if isinstance(node, ast.FunctionDef | ast.Assign):
            exec(compile(ast.Module([node], []), SHAPES, "exec"), names)
    return functions


def check_defaults(schema, stand_in):
    """What the backend leaves out must mean to the stand-in what it means to torch-npu."""
    arguments = {argument.name: argument for argument in schema.arguments}
    for name, parameter in inspect.signature(stand_in).parameters.items():
        assert name in arguments, f"{schema.name} has no argument {name}"
        if parameter.default is not parameter.empty:
            default = arguments[name].default_value
            assert parameter.default == default, f"{schema.name}: {name} defaults to {default}"


def check_graphs(archive):
    tree, ours = ast.parse(archive.read(GRAPHS)), torch_npu_stand_in.npu
    classes = {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
    pairs = {("graph", "__init__"): ours.graph, ("NPUGraph", "update"): ours.NPUGraph.update}
    for (owner, method), stand_in in pairs.items():
        (theirs,) = (node for node in classes[owner] if getattr(node, "name", "") == method)
        assert set(inspect.signature(stand_in).parameters) <= {x.arg for x in theirs.args.args}


def implementation(stand_in, shape_function):
    def call(*args, **kwargs):
        # A schema declares a dtype as an int, so the dispatcher hands over a number.
        typed = {name: DTYPES[kwargs[name]] for name in kwargs.keys() & {"output_dtype"}}
        results = stand_in(*args, **kwargs | typed)
        if shape_function:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            expected = shape_function(*args, **kwargs)
            for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
                # A result that was not asked for is a placeholder, whose shape varies.
                if ours is not None and min(ours.numel(), theirs.numel()) > 1:
                    found, wanted = ((x.shape, x.dtype) for x in (ours, theirs))
                    assert found == wanted, f"{stand_in.__name__} gives {wanted}, not {found}"
        return results

    return call


def start_engine(folder, **options):
    options = {"kv_cache_bytes": 2**23, "max_step_tokens": 160} | options
    runner = scenarios.load_on(choose_npu, torch.device("cpu"), folder, **options)
    assert "by torch" not in runner.traits.arithmetic, "a call was refused; see the warning"
    assert runner._backend._captures_graphs
    return scenarios.rig_for(runner)


def run_engines(root):
    """Between them and their self-checks, they make every kind of call."""
    llama = write_llama(root / "llama", dtype=torch.float16, head_dim=64)
    rig = start_engine(llama)
    scenarios.check_against_portable(rig, llama, scenarios.chat_for_six_turns(rig), 0.02)
    deepseek = write_deepseek(root / "deepseek")
    for folder, options in [
        (llama, {"quantization": "int4"}),
        (write_model(root / "gpt-oss", "gpt_oss", head_dim=64, num_local_experts=8), {}),
        (deepseek, {"quantization": "int4"}),
        (write_msmodelslim(deepseek, root / "int8"), {}),
    ]:
        scenarios.chat_for_six_turns(start_engine(folder, **options))


def main(wheel):
    with zipfile.ZipFile(wheel) as archive:
        schemas, shape_functions = read_schemas(archive), read_shape_functions(archive)
        check_graphs(archive)
    library, operators = torch.library.Library("npu", "DEF"), {}
    for name, stand_in in STAND_INS.items():
        assert name in schemas, f"the wheel has no operator {name}"
        library.define(schemas[name])
        library.impl(name, implementation(stand_in, shape_functions.get(name)), "CPU")
        operators[name] = getattr(torch.ops.npu, name)
        check_defaults(operators[name].default._schema, stand_in)

    graphs = torch_npu_stand_in.npu
    sys.modules["torch_npu"] = SimpleNamespace(__version__="schemas", npu=graphs, **operators)
    runtime_stand_in.install(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as name:
        run_engines(Path(name))
    for name in STAND_INS:
        assert torch_npu_stand_in.calls[name], f"{name} was never called"
        judges = "schema and shapes" if name in shape_functions else "schema"
        print(f"{name}: {torch_npu_stand_in.calls[name]} calls fit its {judges}")


if __name__ == "__main__":
    main(*sys.argv[1:])
