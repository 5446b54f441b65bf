"""Photographs as people have them decode to what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from edtrainer.data.images import photos
from tests.models.towers.tiny import noise

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(image, kind, **settings):
    image.save(content := io.BytesIO(), kind, **settings)
    return content.getvalue()


def flag():
    """64 wide and 32 high: red on the left, and blue on the right."""
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_it_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # A quarter turn clockwise, which puts the left on top.
    content = saved(flag(), kind, exif=exif, quality=95)
    shown = photos.decode(content)
    assert shown.size == photos.checked_size(content) == (32, 64)
    np.testing.assert_allclose([shown.getpixel((16, 4)), shown.getpixel((16, 60))], [RED, BLUE], atol=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_every_orientation_is_pillows_and_is_applied_once(kind):
    exif = Image.Exif()
    for orientation in range(10):
        exif[0x0112] = orientation
        content = saved(noise(8, 16), kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert photos.checked_size(content) == expected.size
        for each in content, photos.as_png(Image.open(io.BytesIO(content))):
            np.testing.assert_array_equal(photos.decode(each), expected)


def test_faulty_exif_does_not_spoil_a_photograph():
    # The resolution is written as text, beside a quarter turn.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    for kind, exif, size in ("JPEG", b"II*\0\x08\0\0\0" + tags, (32, 64)), ("WEBP", b"nonsense", (64, 32)):
        content = saved(flag(), kind, exif=b"Exif\0\0" + exif)
        assert photos.decode(content).size == photos.checked_size(content) == size


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", RED),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", WHITE),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("L", (8, 8), 77), "JPEG", (77, 77, 77)),
        (Image.new("1", (8, 8), 1), "TIFF", WHITE),
        (Image.new("I;16", (8, 8), 257 * 100), "PNG", (100, 100, 100)),
        (Image.new("F", (8, 8), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("RGB", (8, 8), BLUE).quantize(), "GIF", BLUE),
        (Image.new("RGB", (8, 8), BLUE), "WEBP", BLUE),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_each_mode_gives_its_colour(image, kind, colour):
    shown = photos.decode(saved(image, kind))
    assert shown.mode == "RGB"
    np.testing.assert_allclose(shown.getpixel((4, 4)), colour, atol=3)


def declaring(side):
    """A PNG whose header claims that many pixels on a side. Decoding it would fail in another way."""
    content = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (declaring(9000), "9,000 x 9,000 pixels, and the limit is 67,108,864"),
        (declaring(100_000), "far over 67,108,864 pixels"),
        (saved(flag(), "JPEG")[:-40], "damaged or cut short"),
        (saved(flag(), "PNG")[:-40], "damaged or cut short"),
        (saved(flag(), "GIF", save_all=True, append_images=[flag().rotate(180)]), "several pages or frames"),
        (b"%PDF-1.7", "it is a PDF"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"", "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused_with_its_cause(content, cause):
    with pytest.raises(photos.BadImage, match=cause):
        photos.checked_size(content)
