import gc
import importlib
import subprocess
import sys

import pytest

from stanchion_shared.process.imports import collector_paused, hidden


def test_a_hidden_module_can_be_imported_afterwards(tmp_path, monkeypatch):
    (tmp_path / "seldom_wanted.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="seldom_wanted"), hidden(["seldom_wanted"]):
        importlib.import_module("seldom_wanted")
    assert importlib.import_module("seldom_wanted").ANSWER == 42


def test_a_module_that_is_loaded_stays_visible():
    with hidden(["subprocess"]):
        assert importlib.import_module("subprocess") is subprocess
    assert sys.modules["subprocess"] is subprocess


def test_the_collector_resumes_after_an_import_that_fails():
    with pytest.raises(ImportError, match="no_such_module"), collector_paused():
        importlib.import_module("no_such_module")
    gc.unfreeze()
    assert gc.isenabled()


def test_the_compiler_loads_xgrammar_without_the_large_libraries():
    code = "import sys, stanchion_grammar.compiler_process; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "xgrammar" in loaded
    assert not loaded & {"torch", "transformers"}
