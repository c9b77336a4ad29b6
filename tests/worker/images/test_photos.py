import io
import random

import numpy as np
import pytest
from PIL import Image, ImageCms

from stanchion_shared.errors import RequestError
from stanchion_worker.images.photos import decode_photo
from tests.pictures import picture, saved

CLEAN = picture(0, (96, 64))
GREY = CLEAN.convert("L")
# By EXIF's orientation, what a camera has done to the upright picture.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
FINE = {"quality": 100, "subsampling": 0}


def mean_error(data, expected):
    decoded = decode_photo(data, 10**6)
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    return np.abs(np.asarray(decoded, int) - np.asarray(expected.convert("RGB"), int)).mean()


def refusal(data, max_pixels=10**6):
    with pytest.raises(RequestError) as raised:
        decode_photo(data, max_pixels)
    assert raised.value.problem.status == 400
    return str(raised.value)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_turned_photo_comes_out_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(CLEAN.transpose(STORED_AS[orientation]), kind, exif=exif, lossless=True, **FINE)
    assert mean_error(data, CLEAN) < 1


def test_lossless_files_give_the_same_pixels():
    palette, other = CLEAN.quantize(16, dither=Image.Dither.NONE), picture(1)
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    for data, expected in [
        (saved(CLEAN, "BMP"), CLEAN),
        (saved(CLEAN, "WEBP", lossless=True), CLEAN),
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(palette), palette),
        (saved(palette, "GIF", save_all=True, append_images=[other]), palette),
        (saved(GREY), GREY),
        (saved(GREY.convert("LA")), GREY),
        (saved(deep), GREY),
        (saved(GREY.convert("1")), GREY.convert("1")),
        (saved(CLEAN) + b"what an editor appends", CLEAN),
    ]:
        assert mean_error(data, expected) == 0


def test_lossy_files_give_nearly_the_same_pixels():
    screen = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for data, expected in [
        (saved(CLEAN, "JPEG", progressive=True, **FINE), CLEAN),
        (saved(CLEAN, "JPEG", exif=b"Exif\0\0not a directory", **FINE), CLEAN),
        (saved(CLEAN, "MPO", save_all=True, append_images=[picture(1)], **FINE), CLEAN),
        (saved(CLEAN, "AVIF", quality=100, subsampling="4:4:4"), CLEAN),
        (saved(GREY, "JPEG", **FINE), GREY),
        (saved(CLEAN.convert("CMYK"), "JPEG", **FINE), CLEAN),
        (saved(CLEAN.convert("CMYK"), "JPEG", icc_profile=screen, **FINE), CLEAN),
        (saved(CLEAN.convert("CMYK"), "JPEG", icc_profile=b"damaged", **FINE), CLEAN),
    ]:
        assert mean_error(data, expected) < 1


def test_what_is_transparent_is_white():
    ink = np.asarray(GREY) < 128
    expected = Image.fromarray(~ink)
    on_black = Image.new("RGBA", GREY.size)
    on_black.putalpha(Image.fromarray(ink))
    palette = Image.fromarray(ink.astype(np.uint8))
    palette.putpalette([0, 0, 9, 0, 0, 0])
    deep = Image.fromarray(np.where(ink, 0, 700).astype(np.uint16))
    for data in (
        saved(on_black),
        saved(on_black.convert("LA")),
        saved(on_black, "WEBP", lossless=True),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
        saved(deep, transparency=700),
    ):
        assert mean_error(data, expected) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_half_a_file_is_refused(kind):
    data = saved(CLEAN, kind)
    assert "truncated or damaged" in refusal(data[: len(data) * 2 // 3])


def test_other_files_are_refused_with_the_cause():
    assert "is empty" in refusal(b"")
    for data in (b"<svg/>", b"%PDF-1.7", saved(CLEAN, "EPS"), saved(CLEAN, "TIFF")):
        assert "another format" in refusal(data)
    assert "over 200 times" in refusal(saved(Image.new("RGB", (1, 201))))


def test_pixels_are_counted_before_they_are_decoded():
    header = saved(Image.new("1", (3000, 2000)))[:60]
    assert "3000 x 2000 pixels" in refusal(header)
    assert "--max-image-pixels" in refusal(saved(CLEAN), max_pixels=96 * 64 - 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_gives_a_picture_or_a_400(kind):
    rng, whole, outcomes = random.Random(0), saved(CLEAN, kind), set()
    for _ in range(100):
        data = io.BytesIO(whole)
        data.seek(rng.randrange(len(whole)))
        data.write(rng.randbytes(3))
        try:
            outcomes.add(decode_photo(data.getvalue(), 10**6).mode)
        except RequestError as error:
            outcomes.add(error.problem.status)
    assert outcomes <= {"RGB", 400}
