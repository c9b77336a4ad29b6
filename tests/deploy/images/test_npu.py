"""The Ascend image, on a base that has CANN's layout and none of its code."""

import shutil
from pathlib import Path

import pytest

from tests.deploy.images.question import ask
from tests.deploy.images.torch_index import PINS, write_index
from tests.deploy.programs import ProgramError
from tests.harness.collector import Collector
from tests.harness.servers import MODEL, Nats, free_port, wait_until

CANN = Path(__file__).with_name("cann")
HOME = "/usr/local/Ascend/cann"


@pytest.fixture(scope="module")
def base(buildah):
    return buildah.build_folder(CANN, "cann")


@pytest.fixture(scope="module")
def image(buildah, base):
    return buildah.build("worker-npu", CANN_IMAGE=base)


@pytest.fixture
def container(buildah, image):
    with buildah.container(image) as container:
        yield container


def test_torch_is_the_cpu_build_of_the_release_that_torch_npu_is_for(container):
    packages = container.packages()
    assert packages["torch"] == f"{PINS['torch']}+cpu"
    assert packages["torch-npu"].partition(".post")[0] == PINS["torch"]
    assert [name for name in packages if name.startswith(("cuda", "nvidia", "triton"))] == []


def test_cann_sees_the_base_interpreters_packages_and_ours_come_first(container):
    source = "import tbe, numpy, google.protobuf as p; print(numpy.__version__, p.__version__)"
    versions = container.execute("with-cann", "python", "-c", source).split()
    assert versions == [PINS["numpy"], PINS["protobuf"]]


def test_the_user_is_in_the_devices_group_and_may_write_where_cann_does(container):
    assert container.execute("id", "-un") == "stanchion"
    assert container.execute("id", "-G").split() == ["10001", "1000"]
    container.execute("sh", "-c", 'mkdir -p "$ASCEND_WORK_PATH/log" "$HOME/atc_data" kernel_meta')
    assert container.written_folders() == {"cache", "tmp"}


def test_without_cann_the_worker_names_the_library_that_it_cannot_load(buildah, image):
    with Nats() as nats:
        env = {"STANCHION_MODEL": MODEL, "STANCHION_NATS_URL": nats.url}
        with buildah.container(image, **env) as container:
            container.start()
            assert container.wait() != 0
            assert "no npu device" in container.log
            assert f"{HOME}/lib64/libhccl.so" in container.log
            assert "Traceback" not in container.log


def test_it_serves_on_the_cpu_and_exports_spans_beside_the_bases_protobuf(buildah, image):
    port = free_port()
    with Collector() as collector, buildah.container(image, **collector.env) as container:
        container.start("serve", MODEL, "--port", port, "--device", "cpu")
        container.wait_until_healthy()
        assert "Paris" in ask(port)
        wait_until(lambda: collector.spans, "a span")
        assert container.stop() == 0


def test_with_no_argument_torch_comes_from_the_cpu_index(buildah, base, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_INDEX_URL", raising=False)
    context = shutil.copytree(buildah.scratch / "context", tmp_path / "context")
    (context / "docker/install.sh").write_text('#!/bin/sh\necho "from $TORCH_INDEX_URL"; exit 1')
    with pytest.raises(ProgramError, match=r"from https://download\.pytorch\.org/whl/cpu\n"):
        buildah.build_folder(context, "unfinished", "--target", "worker-npu", CANN_IMAGE=base)


def test_a_cuda_build_of_torch_fails_the_build(buildah, base, tmp_path):
    index = write_index(tmp_path, "cu130", cuda="13.0")
    with pytest.raises(ProgramError, match=r"built for CUDA 13\.0; set TORCH_INDEX_URL"):
        buildah.build("worker-npu", CANN_IMAGE=base, TORCH_INDEX_URL=index)


def test_an_unfit_cann_fails_the_build_with_every_reason(buildah):
    faults = [
        f"sed -i s/9.2.0/8.3.RC1/ {HOME}/*/ascend_toolkit_install.info",
        f"chmod o-r {HOME}/lib64/libhccl.so",
        "pip uninstall --yes --break-system-packages decorator",
    ]
    base = buildah.build_folder(CANN, "unfit-cann", FAULT=" && ".join(faults))
    reasons = (
        r"CANN 8\.3, and torch-npu needs 8\.5.*no libhccl\.so that user 10001.*needs decorator"
    )
    with pytest.raises(ProgramError, match=reasons):
        buildah.build("worker-npu", CANN_IMAGE=base)
