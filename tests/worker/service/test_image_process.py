import asyncio
import signal

import psutil
import pytest

from stanchion_shared.errors import RequestError
from stanchion_worker.images.preprocessor import Preprocessor
from stanchion_worker.service import image_process
from stanchion_worker.service.image_process import ImageProcess
from tests.pictures import picture, saved, write_vlm
from tests.worker.images.seeing import settings_for

FILE = saved(picture())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its processor is the one that would import the most."""
    return write_vlm(tmp_path_factory.mktemp("vlm"), "mistral3")


@pytest.fixture
async def images(folder):
    process = ImageProcess(settings_for(folder, max_image_pixels=10_000), folder)
    yield process
    await process.close()
    assert not children()


def children():
    alive = (x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "image_child" in " ".join(child.cmdline())]


async def fetch():
    return FILE


async def refusal(call):
    with pytest.raises(RequestError) as raised:
        await call
    return raised.value.problem


async def test_one_child_serves_callers_at_once_and_outlives_bad_files(images, folder):
    assert not children()
    expected = Preprocessor(folder, {}).prepare(picture())
    leaving = asyncio.create_task(images.describe("a", FILE))
    await asyncio.sleep(0)
    calls = asyncio.gather(images.describe("a", FILE), images.prepare("a", pytest.fail))
    leaving.cancel()
    assert await calls == [expected.layout, expected.tensors]
    (child,) = children()
    assert not any("libtorch" in mapping.path for mapping in child.memory_maps())

    assert "truncated" in (await refusal(images.describe("b", FILE[:200]))).message
    large = saved(picture(size=(101, 100)))
    assert "--max-image-pixels" in (await refusal(images.describe("c", large))).message
    assert await images.prepare("a", pytest.fail) == await images.prepare("d", fetch)
    assert children() == [child]


@pytest.mark.slow
async def test_a_child_that_hangs_fails_one_image_and_one_that_died_none(images, monkeypatch):
    layout = await images.describe("a", FILE)
    children()[0].send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(image_process, "_IMAGE_LIMIT_S", 0.05)
        problem = await refusal(images.describe("b", FILE))
    assert (problem.status, children()) == (400, [])
    assert await images.describe("b", FILE) == layout
    children()[0].kill()
    assert await images.describe("c", FILE) == layout


async def test_an_image_that_kills_its_child_fails_alone(images, monkeypatch):
    run = images._run

    async def fatal(child, data):
        if data == b"fatal":
            child[0].kill()
        return await run(child, data)

    monkeypatch.setattr(images, "_run", fatal)
    problem, layout = await asyncio.gather(
        refusal(images.describe("a", b"fatal")), images.describe("b", FILE)
    )
    assert (problem.status, layout.num_rows) == (400, 35)
    assert "crashed" in problem.message


@pytest.mark.slow
async def test_a_child_that_cannot_start_is_not_the_image_s_fault(folder, tmp_path):
    images = ImageProcess(settings_for(folder), tmp_path)
    assert (await refusal(images.describe("a", FILE))).status == 503
