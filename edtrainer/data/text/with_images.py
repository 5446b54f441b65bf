"""Put each image's own text where the chat template has its placeholder, and then give it its ids."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edtrainer.config.data import DataOptions
from edtrainer.data.conversations.controls import UNSEEN, refusal
from edtrainer.data.conversations.images import MARK, suggests_images
from edtrainer.data.images import sources
from edtrainer.data.images.bounds import bounded_settings
from edtrainer.data.images.encoder import ImageEncoder
from edtrainer.data.images.ids import image_ids
from edtrainer.data.images.patches import ImageProcessor, takes_images
from edtrainer.data.images.pictures import Picture
from edtrainer.data.images.sources import GivenImage
from edtrainer.data.prefixes import ID_BITS
from edtrainer.data.records import BadRow, Message, UnfitTemplate
from edtrainer.data.text.branches import Rendered
from edtrainer.data.text.tokenizer import Tokenizer, read_model_config
from edtrainer.data.values import fold, one_or_many
from edtrainer.io import files
from edtrainer.io.errors import UserError

# The files with an image processor's settings, and the key that they are under. The first has the last word.
PROCESSOR_FILES = {"processor_config.json": "image_processor", "preprocessor_config.json": None}
# An image whose tiles have so many times its own pixels costs far more than it need.
_ENLARGED = 4
_IMAGE_TAG = re.compile(r"<img>([^<]+)</img>")
_GROUNDING_TAG = re.compile(r"<bbox>|<ref-object>")


def seeing(tokenizer: Tokenizer, options: DataOptions, model: Path, adapter: Path | None = None) -> Tokenizer:
    """Give a tokenizer the image processor of the model in that folder, if it has one, or of its adapter."""
    config, most = read_model_config(model), options.images.max_pixels
    if not takes_images(config):
        if most:
            raise UserError(
                "images.max_pixels has no effect, since this model takes no images. Leave it out."
            )
        return tokenizer
    own = _processor_files(adapter) if adapter else {}
    found = own or _processor_files(model)
    settings: dict = next((_settings(name, values) for name, values in found.items()), {})
    changes = bounded_settings(ImageProcessor.of(config, settings), most) if most and settings else {}
    saved = {}
    if changes or own:
        for name, values in found.items():
            _settings(name, values).update(changes)
            saved[name] = json.dumps(values, indent=2).encode()
    cache = str(options.cache_path.absolute())
    keeps_features = getattr(options.images, "cache", False) is not False
    fetches = getattr(options.images, "fetch", False)
    images = ImageEncoder(config, settings, cache, f"{cache}/stores", fetches, keeps_features)
    return dataclasses.replace(tokenizer, images=images, saved_files=tokenizer.saved_files | saved)


def _processor_files(folder: Path) -> dict[str, dict]:
    found = {name: files.read_json(folder / name) for name in PROCESSOR_FILES}
    return {
        name: values
        for name, values in found.items()
        if isinstance(values, dict) and isinstance(_settings(name, values), dict)
    }


def _settings(name: str, values: dict) -> Any:
    return values.get(key) if (key := PROCESSOR_FILES[name]) else values


def check_can_see(tokenizer: Tokenizer, first: GivenImage) -> None:
    """Refuse a row whose images could not reach the model."""
    if not (images := tokenizer.images):
        advice = "Use a model that takes images, or leave such rows out"
        if first.field.endswith(".content"):
            raise BadRow(
                f"field `{first.field}` has a part of type image, which this model cannot see.\n{advice}"
            )
        raise refusal(first.field, UNSEEN, advice)
    processor = images.processor
    if tokenizer.backend.token_to_id(processor.image_token) != processor.image_token_id:
        raise UserError(
            f"The model's image token has the id {processor.image_token_id}, and in {tokenizer.name} that is "
            f"not {processor.image_token}. Use the model's own tokenizer."
        )
    if not any(processor.placeholder in template for template in tokenizer.templates.values()):
        raise UserError(
            f"The rows have images, and the chat template never writes their {processor.placeholder}. "
            "Pass --chat-template with the model's instruction-tuned version, or leave that option out."
        )


def check_no_image_is_unused(fields: Mapping[str, Any], folder: str) -> None:
    """Refuse a column of images that nothing reads, since a model that could see would answer blind."""
    for name, value in fields.items():
        first = next(iter(one_or_many(value)), None)
        first = first.get("bytes") if isinstance(first, dict) else first
        if sources.is_image(first, folder) or (sources.has_image_suffix(first) and suggests_images(name)):
            advice = f"To show it to the model, add images={fold(name)} to --columns"
            raise refusal(fold(name), "seems to hold an image, which would not be used", advice)


def check_no_tag_is_unread(turns: Sequence[Message], unread: Collection[str], folder: str) -> None:
    """Refuse the tags that ms-swift fills in, since here they would train as text."""
    for turn in turns:
        text = turn["content"]
        if (tag := _IMAGE_TAG.search(text)) and sources.is_image(tag[1], folder):
            raise BadRow(
                f"its text names an image as {tag[0]:.80}, which is not read.\n"
                f"Write {MARK} in its place, and list the file in a field `images`"
            )
        if "objects" in unread and (tag := _GROUNDING_TAG.search(text)):
            raise refusal("objects", f"is not written in place of {tag[0]}", "Write its values into the text")


def check_no_placeholder(text: str, images: ImageEncoder | None) -> None:
    """For a conversation with no images."""
    if images and (placeholder := images.processor.placeholder) in text:
        raise _stray(placeholder)


def _stray(token: str) -> BadRow:
    return BadRow(
        f"its text holds {token}, the model's own token for an image, where it has no image.\n"
        "If its images are in a column of your own, name it, as in --columns images=photo"
    )


def expanded(
    rendered: Rendered, pictures: Sequence[Picture], trains_all: bool = False
) -> tuple[Rendered, Sequence[Picture]]:
    """Write out its images, the first of `pictures`, and return them. `trains_all` targets all else."""
    processor = pictures[0].processor
    pieces = rendered.text.split(processor.placeholder)
    if len(pieces) - 1 > len(pictures):
        raise _stray(processor.placeholder)
    if any(processor.image_token in piece for piece in pieces):
        raise _stray(processor.image_token)
    shown = pictures[: len(pieces) - 1]
    texts = [picture.layout.text for picture in shown]
    lengths = np.array([len(piece) for piece in pieces])
    # Where each piece starts, before and after.
    before = np.cumsum([0, *(lengths[:-1] + len(processor.placeholder))])
    after = np.cumsum([0, *(lengths[:-1] + np.array([len(text) for text in texts], int))])
    spans = list(zip(after.tolist(), (after + lengths).tolist(), strict=True))
    if not trains_all:
        shifts = (
            (after - before)[np.searchsorted(before, start, "right") - 1] for start, _ in rendered.spans
        )
        moved = zip(rendered.spans, map(int, shifts), strict=True)
        spans = [(start + shift, end + shift) for (start, end), shift in moved]
    text = "".join(piece + image for piece, image in zip(pieces, [*texts, ""], strict=True))
    return rendered._replace(text=text, spans=[span for span in spans if span[0] < span[1]], shared=0), shown


def check_all_shown(text: str, wanted: int, processor: ImageProcessor) -> None:
    if (shown := text.count(processor.placeholder)) < wanted:
        raise UnfitTemplate(
            f"the chat template shows {shown} of its {wanted} images.\nPut them in the user's turns"
        )


def image_tally(pictures: Collection[Picture]) -> dict[str, int]:
    """Count one row's images for the account."""
    seen = (
        each.layout.patches * each.processor.patch_size**2 / (each.width * each.height) for each in pictures
    )
    return {
        "images/count": len(pictures),
        "images/tokens": sum(picture.layout.tokens for picture in pictures),
        "images/enlarged": sum(
            ratio > _ENLARGED and picture.layout.views > 1
            for ratio, picture in zip(seen, pictures, strict=True)
        ),
    }


def give_image_ids(tokens: np.ndarray, pictures: Sequence[Picture]) -> None:
    """Replace, in place, the placeholder ids of an expanded text. None of them stays a target."""
    places = np.flatnonzero((tokens & ID_BITS) == pictures[0].processor.image_token_id)
    tokens[places] = np.concatenate([image_ids(each.key, each.layout.tokens) for each in pictures])


def with_image_tokens(tokens: list[int], pictures: Sequence[Picture]) -> list[int]:
    """Return a prompt in which they are replaced likewise."""
    own = (token for picture in pictures for token in picture.tokens())
    placeholder = pictures[0].processor.image_token_id
    return [next(own) if token == placeholder else token for token in tokens]
