"""The CUDA image, with no driver, or with one that has the real one's names and no GPU."""

import pytest

from tests.deploy.images.torch_index import PINS, write_index
from tests.deploy.programs import ProgramError
from tests.harness.servers import MODEL, Nats

WRITE_DRIVER = r"""
import os, pathlib, re, subprocess, triton
header = pathlib.Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"
names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text())) - {"cuDriverGetVersion"}
source = "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }\n"
source += "".join(f"int {name}() {{ return 100; }}\n" for name in names)  # no device
os.chdir("/driver")
os.mkdir("lib64")
command = "gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o lib64/libcuda.so.1 -x c -"
subprocess.run(command.split(), input=source, text=True, check=True)
os.mkdir("bin")
os.symlink("/usr/bin/true", "bin/nvidia-smi")
"""
COMPILE_KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def clear(values):
    tl.store(values + tl.arange(0, 32), 0)

source = triton.compiler.ASTSource(clear, {"values": "*i32"})
print(triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"][1:4].decode())
"""


@pytest.fixture(scope="module")
def image(buildah):
    return buildah.build("worker-cuda")


@pytest.fixture(scope="module")
def gke_volume(buildah, image, tmp_path_factory):
    """A driver for CUDA 12.4, where GKE mounts one."""
    (folder := tmp_path_factory.mktemp("driver")).chmod(0o777)
    with buildah.container(image, [f"{folder}:/driver"]) as container:
        container.python(WRITE_DRIVER)
    return f"{folder}:/usr/local/nvidia:ro"


def test_the_backend_imports_with_a_cuda_torch_and_the_triton_that_is_tested(buildah, image):
    source = "import torch, stanchion_worker.backends.cuda.backend; print(bool(torch.version.cuda))"
    with buildah.container(image) as container:
        assert container.python(source) == "True"
        assert container.packages()["triton"] == PINS["triton"]
        container.execute("pip", "check")


def test_triton_compiles_a_kernel_as_the_images_user(buildah, image, tmp_path):
    (script := tmp_path / "kernel.py").write_text(COMPILE_KERNEL)
    with buildah.container(image, [f"{script}:/kernel.py:ro"]) as container:
        assert container.execute("python", "/kernel.py") == "ELF"
        assert container.written_folders() - {"tmp"} == {"cache"}


def test_a_driver_at_gkes_path_is_found_and_triton_builds_its_launcher(buildah, image, gke_volume):
    source = (
        "from triton.backends.nvidia import driver;"
        "print(*driver.libcuda_dirs(), driver.CudaUtils().launch.__name__)"
    )
    with buildah.container(image, [gke_volume]) as container:
        assert container.python(source) == "/usr/local/nvidia/lib64 launch"
        assert container.execute("which", "nvidia-smi") == "/usr/local/nvidia/bin/nvidia-smi"
        source = "import torch; torch.cuda.is_available(); print(open('/proc/self/maps').read())"
        assert "/usr/local/nvidia/lib64/libcuda.so.1" in container.python(source)


@pytest.mark.parametrize("has_driver", [False, True])
def test_without_a_gpu_the_worker_says_so(buildah, image, gke_volume, has_driver):
    with Nats() as nats:
        env = {"STANCHION_MODEL": MODEL, "STANCHION_NATS_URL": nats.url}
        with buildah.container(image, [gke_volume] * has_driver, **env) as container:
            container.start()
            assert container.wait() != 0
            assert "no cuda device" in container.log
            assert "CUDA 13 needs driver 580" in container.log
            assert has_driver or "Found no NVIDIA driver" in container.log
            assert "Traceback" not in container.log


@pytest.mark.parametrize(
    ("torch", "complaint"),
    [
        ({"build": "xpu"}, "built without CUDA; set CUDA_TORCH_INDEX_URL"),
        ({"build": "cu126", "cuda": "12.6", "triton": "3.0.0"}, "another, run `make pin`"),
    ],
    ids=["no CUDA", "another Triton"],
)
def test_a_wrong_torch_fails_the_build(buildah, tmp_path, torch, complaint):
    with pytest.raises(ProgramError, match=complaint):
        buildah.build("worker-cuda", CUDA_TORCH_INDEX_URL=write_index(tmp_path, **torch))
