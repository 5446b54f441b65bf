"""Bring a row's images into its turns, however they were given.

In the normal form a turn with images has `<image>` in its text for each, and lists them under `images`.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from edtrainer.data.images.photos import BadImage, as_png
from edtrainer.data.images.sources import GivenImage
from edtrainer.data.records import BadRow, Message
from edtrainer.data.values import either, fold, folded, is_empty, one_or_many

MARK = "<image>"
# The names by which --columns maps a column of images.
MAPPED = ("images", "image")
REJECTED = "rejected_images"  # ms-swift's, for the rejected side of a pair.

_FIELD = re.compile(
    r"((?:decoded_|input_|question_)?(?:image|img|picture|screenshot)s?"
    r"|(?:image|img)_?(?:path|url|file|filename|data|base64|bytes)s?)(?:_?\d+)?"
)
# A column of such a name is not read, but may hold images.
_LIKELY_FIELD = re.compile(
    r"(photo(graph)?|scan|pic|figure|jpe?g|png|webp)s?(_?(path|url|file|filename|data|base64|bytes)s?)?(_?\d+)?"
)
_PART_TYPES = ("image", "image_url", "input_image")
# Each vendor wraps an image in objects with some of these keys.
_WRAPPERS = (
    *("bytes", "data", "url", "path", "image", "image_url", "source", "base64", "value"),
    *("inline_data", "file_data", "file_uri"),
)


@functools.lru_cache(1024)
def image_fields(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the fields that hold images: one, or a series such as `image_1` and `image_2`.

    Any other is likely a copy, and is left for the user to settle.
    """
    series: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str) and (found := _FIELD.fullmatch(fold(name))):
            series.setdefault(found[1], []).append(name)
    chosen = next((series[name] for name in MAPPED if name in series), next(iter(series.values()), []))
    return tuple(sorted(chosen, key=lambda name: (len(name), fold(name))))


def suggests_images(name: str) -> bool:
    return bool(_LIKELY_FIELD.fullmatch(fold(name)))


def listed_images(fields: Iterable[tuple[str, Any]]) -> list[GivenImage]:
    """Read the images of a row's or a turn's fields."""
    images = []
    for name, value in fields:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = _from_cell(value)
        values = (_unwrapped(each, name) for each in one_or_many(value))
        images += [GivenImage(each, name) for each in values if each is not None]
    return images


def take_images(others: dict[str, Any], names: tuple[str, ...]) -> list[GivenImage] | None:
    """Remove a row's images from its folded `others`. `names` are all its fields, null ones too."""
    if not (fields := image_fields(names)):
        return None
    return listed_images((name, others.pop(name)) for name in map(fold, fields) if name in others)


def image_of_part(part: dict[str, Any], field: str) -> GivenImage | None:
    """Return the image of a folded part of a turn's content, if it is one."""
    blob = either(part, "inline_data") or either(part, "file_data")  # Gemini's.
    is_image = isinstance(blob, dict) and str(either(folded(blob), "mime_type")).startswith("image/")
    if "type" in part:
        is_image |= part["type"] in _PART_TYPES
    else:
        is_image |= "text" not in part and ("image" in part or "image_url" in part)
    if not is_image:
        return None
    index = part.get("index")
    return GivenImage(_unwrapped(part, field), field, index if isinstance(index, int) else 0)


def with_images(turns: list[Message], images: Sequence[GivenImage] | None) -> list[Message]:
    """Give the row's images to the places that its turns mark. If they mark none, those open the first.

    `images` is None if the row has no field for them. `<image>` is then just text.
    """
    if images is None and not any("images" in turn for turn in turns):
        return turns
    places = [_places(turn, number, images is not None) for number, turn in enumerate(turns, 1)]
    images = images or ()
    count = sum(map(len, places))
    unfilled = sum(image.value is None for own in places for image in own)
    if images and not count:
        first = next((number for number, turn in enumerate(turns) if turn["role"] == "user"), None)
        if first is None:
            raise BadRow(f"field `{images[0].field}` has an image, and there is no user's turn to put it in")
        opened = turns[first] | {"content": MARK * len(images) + turns[first]["content"], "images": [*images]}
        return [*turns[:first], opened, *turns[first + 1 :]]
    is_copy = not unfilled and len(images) == count
    if unfilled != len(images) and not is_copy:
        raise BadRow(
            f"the places for images in its turns ({MARK}, or a part of type image) number {unfilled}, "
            f"and its images {len(images)}"
        )
    waiting = iter(_as_asked_for(images, places))
    filled = ([next(waiting) if image.value is None else image for image in own] for own in places)
    return [turn | {"images": own} if own else turn for turn, own in zip(turns, filled, strict=True)]


def images_of(turns: Iterable[Message]) -> list[GivenImage]:
    return [image for turn in turns for image in turn.get("images", ())]


def as_parts(turn: Message) -> list[dict[str, str]]:
    """Return a turn's content as the chat templates of multimodal models take it."""
    if "images" not in turn:
        return [{"type": "text", "text": turn["content"]}]
    pieces = filter(None, re.split(f"({MARK})", turn["content"]))
    return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _places(turn: Message, number: int, row_has_field: bool) -> list[GivenImage]:
    own = turn.get("images", [])
    if turn["role"] == "assistant":
        if own:
            raise BadRow(f"turn {number} is the assistant's and has an image, but a model writes only text")
        return []
    marks = turn["content"].count(MARK)
    if own and marks != len(own):
        raise BadRow(f"the places for images in turn {number} number {marks}, and its images {len(own)}")
    return own or [GivenImage(None, "")] * (marks if row_has_field else 0)


def _as_asked_for(images: Sequence[GivenImage], places: list[list[GivenImage]]) -> list[GivenImage]:
    """Order a row's images by the `index` of its empty places. If one repeats, each turn counts anew."""
    asked = [(turn, place.index) for turn, own in enumerate(places) for place in own if place.value is None]
    if len({index for _, index in asked}) == len(asked):
        asked = [(0, index) for _, index in asked]
    taken = dict(zip(sorted(range(len(asked)), key=asked.__getitem__), images, strict=False))
    return [taken[place] for place in range(len(asked))]


def _from_cell(text: str) -> Any:
    """A table holds a list as JSON, or as pandas writes one."""
    for spelling in (text, text.replace("'", '"')):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(spelling)
    return text


def _unwrapped(value: Any, field: str) -> str | bytes | None:
    if isinstance(value, GivenImage):  # Of a turn that has been read before.
        return value.value
    while isinstance(value, dict):
        wrapped = folded(value)
        value = next(filter(None, (either(wrapped, name) for name in _WRAPPERS)), None)
        if value is None and wrapped.keys() - {"type", "text", "index", *_WRAPPERS}:
            raise BadRow(
                f"field `{field}` has an image with no path, URL or bytes ({', '.join(wrapped):.80})"
            )
    if hasattr(value, "getexif"):  # A PIL image.
        try:
            return as_png(value)
        except BadImage as problem:
            raise BadRow(f"field `{field}` has an image that cannot be used: {problem}") from None
    if isinstance(value, bytes) or hasattr(value, "__fspath__"):
        return value if isinstance(value, bytes) else str(value)
    if isinstance(value, str | None | float | bool) and is_empty(value):
        return None
    if not isinstance(value, str):
        raise BadRow(
            f"field `{field}` must hold an image, as a path, a URL or bytes, and holds {value!r:.60}.\n"
            f"If it has no bearing, pass --ignore-fields {field.rpartition('.')[2]}"
        )
    return value.strip()
