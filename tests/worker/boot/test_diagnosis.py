"""`stanchion doctor`, as a user runs it."""

import os
import subprocess
import sys

from stanchion.doctor import DoctorSettings, _examine_model
from tests.gateway.fake_fleet import MODEL
from tests.gateway.tool_templates import TEMPLATES
from tests.harness.servers import Nats, Redis, free_port
from tests.worker.speech.tiny_whisper import write_whisper

NO_CANN = 'raise ImportError("libhccl.so: cannot open shared object file")'


def doctor(*arguments, path=None):
    """The exit status, and by verdict the text of each subject's last line."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("STANCHION_")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [path, env.get("PYTHONPATH")])))
    command = [sys.executable, "-m", "stanchion", "doctor", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=200)
    assert not result.stderr
    lines = {"ok": {}, "FAIL": {}}
    for line in result.stdout.splitlines():
        verdict, subject, text = line.split(maxsplit=2)
        lines[verdict][subject] = text
    return result.returncode, lines["ok"], lines["FAIL"]


def install(folder, module, source, entry_points):
    (folder / f"{module}.py").write_text(source)
    (info := folder / f"{module}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(entry_points)


def install_torch_npu_without_cann(folder):
    install(folder, "torch_npu", NO_CANN, "[torch.backends]\ntorch_npu = torch_npu:_autoload\n")


def test_a_sound_machine_passes_even_with_a_torch_npu_that_cannot_load(tmp_path):
    install_torch_npu_without_cann(tmp_path)
    with Nats() as nats, Redis() as redis:
        urls = "--nats-url", nats.url, "--redis-url", redis.url
        status, fine, problems = doctor("--device", "cpu", *urls, path=tmp_path)
    assert (status, problems) == (0, {})
    assert "torch-npu 0" in fine["packages"]
    assert "libhccl.so" in fine["npu"]
    assert fine["backend"].startswith("cpu: ")
    assert fine.keys() >= {"self-check", "NATS", "Redis"}


def test_each_problem_is_one_line_with_its_remedy(tmp_path):
    install_torch_npu_without_cann(tmp_path)
    install(tmp_path, "broken", "import absent_sdk", "[stanchion.backends]\nbroken = broken:load\n")
    address = f"user:hunter2@127.0.0.1:{free_port()}"
    urls = "--nats-url", f"nats://{address}", "--redis-url", f"redis://{address}"
    status, _, problems = doctor("--device", "npu", *urls, path=tmp_path)
    assert (status, list(problems)) == (1, ["plug-in", "backend", "NATS", "Redis"])
    assert "absent_sdk" in problems["plug-in"]
    assert "no npu device (libhccl.so" in problems["backend"]
    assert "set_env.sh" in problems["backend"]
    assert "--nats-url" in problems["NATS"]
    assert "--redis-url" in problems["Redis"]
    assert "hunter2" not in str(problems)


def test_a_wrong_kernel_fails_the_check(tmp_path):
    sabotage = (
        "from stanchion_worker import _kernels\n"
        "norm = _kernels.rms_norm\n"
        "_kernels.rms_norm = lambda cpu, weight, _: norm(cpu, weight, 0.5)\n"
    )
    install(tmp_path, "sabotage", sabotage, "[stanchion.backends]\nsabotage = sabotage:norm\n")
    status, _, problems = doctor("--device", "cpu", path=tmp_path)
    assert (status, list(problems)) == (1, ["self-check"])
    assert "rms_norm failed its self-check" in problems["self-check"]


def test_a_crash_in_the_device_check_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.kill(os.getpid(), 9)")
    status, fine, problems = doctor(path=tmp_path)
    assert status == 1
    assert "killed by signal 9" in problems["backend"]
    assert "NATS" in fine


def test_a_device_check_that_hangs_is_ended(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.pause()")
    status, _, problems = doctor("--step-timeout", "0.5", path=tmp_path)
    assert status == 1
    assert "more than --step-timeout" in problems["backend"]


def test_models_dialect_is_shown(tmp_path):
    (tmp_path / "xml.jinja").write_text(TEMPLATES["xml"])
    template = "--chat-template", str(tmp_path / "xml.jinja")
    status, fine, _ = doctor(MODEL, "--device", "cpu", *template)
    assert status == 0
    assert "<function=NAME>" in fine["calls"]
    assert fine["thinking"] == "'<think>' to '</think>'"


def test_a_speech_model_is_not_offered_a_chat_template(tmp_path):
    (finding,) = _examine_model(str(write_whisper(tmp_path)), DoctorSettings())
    assert finding.text.endswith("transcribes speech in 2 languages, and does not chat")
    assert not finding.is_problem
