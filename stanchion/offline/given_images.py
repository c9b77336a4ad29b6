"""A call's pictures, as the files that a client of the server would send."""

import base64
import io
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import Image
from stanchion_shared.byte_cache import ByteCache

_CACHE_BYTES = 256 * 2**20
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_ORIENTATION = 0x0112  # in EXIF


class PictureFiles:
    """For one call, whose arguments keep its pictures alive. Any thread may use it."""

    def __init__(self) -> None:
        self._files = ByteCache[bytes](_CACHE_BYTES)  # many prompts may share a picture
        self._lock = threading.Lock()  # and Pillow changes one as it reads or saves it

    def images(self, pictures: Any) -> list[Image]:
        """For `multi_modal_data["image"]`, which is one picture or a list."""
        listed = pictures if isinstance(pictures, list | tuple) else [pictures]
        params = {f"multi_modal_data.image[{index}]": each for index, each in enumerate(listed)}
        return [Image(param, self._file(each, param)) for param, each in params.items()]

    def with_urls(self, messages: Any) -> Any:
        """Replaces `image_pil` parts. Whatever is malformed is left for validation to describe."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._message(each, f"messages[{i}]") for i, each in enumerate(messages)]

    def _message(self, message: Any, param: str) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple):
            return message
        content = [self._part(part, f"{param}.content[{i}]") for i, part in enumerate(parts)]
        return {**message, "content": content}

    def _part(self, part: Any, param: str) -> Any:
        if not isinstance(part, Mapping) or "image_pil" not in part:
            return part
        text = base64.b64encode(self._file(part["image_pil"], f"{param}.image_pil")).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}

    def _file(self, picture: Any, param: str) -> bytes:
        if isinstance(picture, bytes):
            return picture
        if not hasattr(type(picture), "getexif") and not hasattr(picture, "__array_interface__"):
            kinds = "a PIL image, a numpy array or a file's bytes"
            raise bad_field(param, f"must be {kinds}, got a {type(picture).__name__}")
        with self._lock:
            if (file := self._files.get(key := str(id(picture)))) is None:
                try:
                    file = _as_png(picture)
                except (OSError, TypeError, ValueError) as error:
                    complaint = f"is not a usable picture ({error})"
                    raise bad_field(param, complaint) from None
                self._files.put(key, file, len(file))
        return file


def _as_png(picture: Any) -> bytes:
    """It keeps the transparency and the rotation, which the worker treats as it does any file's."""
    from PIL import Image as Pillow  # an extra

    image = picture if isinstance(picture, Pillow.Image) else Pillow.fromarray(picture)
    if image.mode == "F":
        raise ValueError("its values are floats, of no known range; convert them to uint8")
    image.load()  # which turns a TIFF upright, and takes its orientation away
    exif = Pillow.Exif()
    exif[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.mode.startswith("I"):  # grey in 16 bits, of either byte order or widened to 32
        image = Pillow.fromarray(np.asarray(image).clip(0, 2**16 - 1).astype("<u2"))
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif, icc_profile=None)
    return file.getvalue()
