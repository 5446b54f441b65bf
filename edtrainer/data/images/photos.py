"""Decode an image's file to the upright RGB pixels that a viewer shows."""

import base64
import contextlib
import io
import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # Jobs without images do not import Pillow.
    from PIL.Image import Image

# It holds a photograph of 64 megapixels.
MAX_PIXELS = 2**26
# Pillow reads others too, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC = rb"....ftyp(hei|hev|mif1)"
# With HEIC's, so that it is refused by name.
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|....ftypavi|" + _HEIC,
    re.DOTALL,
)
_OTHER_FILES = {
    _HEIC: "it is HEIC, which is not read. Convert it to JPEG",
    rb"%PDF-": "it is a PDF. Save each page as an image",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the image itself. Run `git lfs pull`",
    rb"\Z": "it is empty",
}
_ORIENTATION = 0x0112
# By EXIF's orientation, the transposition that sets an image upright.
_FLIPS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_QUARTER_TURNS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_THUMBNAIL = 192, 192


class BadImage(Exception):
    """Why an image cannot be used. Whoever catches it knows which one it is."""


def starts_as_image(content: bytes) -> bool:
    return bool(_SIGNATURE.match(content))


def decode(content: bytes) -> "Image":
    with _opened(content) as image:
        return _as_shown(image)


def checked_size(content: bytes) -> tuple[int, int]:
    """Return the width and height as shown, once all of the file is known to decode."""
    with _opened(content) as image:
        if image.format not in ("JPEG", "MPO"):
            return _as_shown(image).size
        width, height = image.size
        image.draft(None, (1, 1))  # At an eighth of the size, which reads the same bytes.
        image.load()
        return (height, width) if _orientation(image) in _QUARTER_TURNS else (width, height)


def as_png(image: "Image") -> bytes:
    """Return the file of an image in memory, with no loss."""
    _check_size(image)
    with _explained():
        _as_shown(image).save(content := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return content.getvalue()


def data_url(content: bytes, kind: str = "image") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail(image: "Image") -> str:
    """Return a small copy, as a data URL."""
    small = image.copy()
    small.thumbnail(_THUMBNAIL)
    small.info.clear()
    small.save(content := io.BytesIO(), "JPEG", quality=70)
    return data_url(content.getvalue(), "image/jpeg")


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator["Image"]:
    """Only the header has been read when this yields."""
    from PIL import Image, UnidentifiedImageError

    with _explained():
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            causes = (cause for start, cause in _OTHER_FILES.items() if re.match(start, content, re.DOTALL))
            raise BadImage(next(causes, f"it is none of {', '.join(_FORMATS)}, or is damaged")) from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise BadImage(f"it has far over {MAX_PIXELS:,} pixels, the limit. Save it smaller") from None
        _check_size(image)
        # A phone's JPEG may hold a second picture, such as a depth map, which no viewer shows.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise BadImage("it has several pages or frames. Save each as an image of its own")
        yield image


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BadImage, InterruptedError):
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise BadImage(f"it is damaged or cut short ({error!s:.200})") from None


def _check_size(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(
            f"it has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXELS:,}. "
            "Save it smaller"
        )


def _orientation(image: "Image") -> int:
    """As in a viewer, EXIF data that cannot be read turns nothing."""
    image.load()  # A TIFF is turned as it loads, and loses the tag.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
        return int(image.getexif().get(_ORIENTATION, 1))
    return 1


def _as_shown(image: "Image") -> "Image":
    from PIL import Image

    # Not `exif_transpose`, which writes all the tags again, and fails on any that a camera got wrong.
    if turn := (_FLIPS | _QUARTER_TURNS).get(_orientation(image)):
        image = image.transpose(Image.Transpose[turn])
        # So that nothing turns it again.
        image.info = {name: value for name, value in image.info.items() if name == "transparency"}
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_in_eight_bits(np.asarray(image)))
    if image.has_transparency_data:  # Dropping alpha would leave black text on black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values, is_16_bit = np.nan_to_num(values.astype(np.float32)), values.dtype.itemsize == 2
    brightest = values.max()
    # Wider types say nothing of their range, so the values do.
    white = 65535 if is_16_bit else next((top for top in (1, 255, 65535) if brightest <= top), brightest)
    return np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
