"""Decodes an image's file into the picture that a viewer would show: upright, in RGB, on white."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stanchion_shared.errors import RequestError, bad_request

# Pillow has many more, and runs other programs for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
_REMEDY = "send a JPEG, PNG, WebP, GIF, BMP or AVIF file"
_MAX_ASPECT = 200

Image.MAX_IMAGE_PIXELS = None  # the operator's limit stands in for Pillow's


def decode_photo(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame, if it has several."""
    if not data:
        raise bad_request(f"The image is empty; {_REMEDY}")
    try:
        with warnings.catch_warnings(action="ignore"):  # of flaws in its metadata
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            _check_shape(*image.size, max_pixels)
            image.load()
            # Cameras write tags that Pillow cannot read, or write back once it has turned this.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise bad_request(
            f"The image is in another format, or its header is damaged; {_REMEDY}"
        ) from None
    except Exception as error:  # each decoder has its own ways to fail
        raise bad_request(
            f"The image is truncated or damaged ({error}); send the whole file"
        ) from None


def _check_shape(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise bad_request(
            f"The image has {width} x {height} pixels, more than the limit of {max_pixels:,} "
            "(--max-image-pixels); scale it down"
        )
    if max(width, height) > _MAX_ASPECT * min(width, height):
        raise bad_request(
            f"The image has {width} x {height} pixels, so one side is over {_MAX_ASPECT} times "
            "the other; crop or pad it"
        )


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip at 255
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms  # not every build of Pillow has it

        with contextlib.suppress(ImageCms.PyCMSError):  # it is damaged, or not of inks
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
