import io

import numpy as np
import pytest
from PIL import Image

from stanchion.offline.given_images import PictureFiles
from stanchion_shared.errors import RequestError
from stanchion_worker.images.photos import decode_photo
from tests.pictures import picture, saved


def seen(given):
    [image] = PictureFiles().images(given)
    return np.asarray(decode_photo(image.source, 10**6))


def test_a_tiff_is_turned_once():
    upright, exif = picture(), Image.Exif()
    exif[0x0112] = 6
    file = saved(upright.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif)
    assert np.array_equal(seen(Image.open(io.BytesIO(file))), upright)


@pytest.mark.parametrize("kind", ["<u2", ">u2", "<i4"])
def test_grey_in_16_bits_keeps_its_levels(kind):
    grey = picture().convert("L")
    deep = (np.asarray(grey).astype(int) * 257).astype(kind)
    assert np.array_equal(seen(deep), grey.convert("RGB"))


def test_floats_are_refused():
    with pytest.raises(RequestError, match="floats"):
        seen(np.ones((8, 8), np.float32))
