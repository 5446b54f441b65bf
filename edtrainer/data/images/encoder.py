"""From the images that a row gives to their tokens. A tokenizer has one of these if its model sees images."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edtrainer.data.images import photos, sources
from edtrainer.data.images.ids import KEY_WORDS, key_of
from edtrainer.data.images.patches import ImageProcessor
from edtrainer.data.images.photos import BadImage
from edtrainer.data.images.pictures import Picture
from edtrainer.data.images.sources import GivenImage
from edtrainer.data.images.store import ImageFile, ImageStore
from edtrainer.data.records import BadRow
from edtrainer.io import checksums
from edtrainer.io.errors import UserError
from edtrainer.io.paths import is_url
from edtrainer.io.redaction import redact

_NOTES = "image-notes"
# All of config.json that an image's tokens, pixels and features depend on.
_IMAGE_SETTINGS = (
    *("model_type", "vision_config", "scale_factor", "mm_tokens_per_image"),
    *("image_token_id", "image_token_index"),
)


class HasImages(UserError):
    """Rows were being read as text, and turn out to have images."""


@dataclasses.dataclass(frozen=True)
class ImageEncoder:
    # The model's config.json, and the settings of its image processor.
    config: Mapping[str, Any]
    settings: Mapping[str, Any]
    # The local cache. It has the features, each image's size, and the key of each URL.
    cache: str
    # The folder of the token stores, beside which images are copied. With None nothing is written, anywhere.
    stores: str | None
    fetches: bool = False
    # Whether a frozen tower's features of prompts go to the cache, as they do in training.
    keeps_features: bool = False

    @functools.cached_property
    def processor(self) -> ImageProcessor:
        return ImageProcessor.of(self.config, self.settings)

    @property
    def store(self) -> ImageStore:
        return ImageStore(f"{self.stores or self.cache}/images")

    @property
    def fingerprint(self) -> str:
        """It is the same for a model and its export, whose config.json differ elsewhere."""
        return checksums.digest([self.config.get(name) for name in _IMAGE_SETTINGS], dict(self.settings))

    def load(self, given: GivenImage, folder: str | None, listed: list[ImageFile] | None = None) -> Picture:
        """Read and check an image. With no `folder`, it must be inside its row. Raises `BadRow`.

        With `listed` the image is copied to the store, and where it came from is added to that list.
        """
        if not self.settings:
            raise UserError(
                "The model has no preprocessor_config.json, which says how to resize its images. "
                "Copy that file from the model that it was made from."
            )
        assert given.value is not None
        try:
            if sources.is_inline(given.value):
                picture = self._measured(sources.inline_bytes(given.value))
            elif folder is None:
                raise BadImage("it must be given inside the request, as a data URL in base64")
            elif sources.is_address(name := str(given.value)):
                if not self.fetches:
                    raise BadImage("it is at an address, and none is fetched unless you pass --images.fetch")
                picture = self._fetched(sources.locate(name, folder))
            elif is_url(location := sources.locate(name, folder)) and not sources.is_in_bucket(location):
                picture = self._fetched(location)
            else:
                return self._from_file(name, folder, location, listed)
        except BadImage as problem:
            name = "" if sources.is_inline(given.value) else f" ({redact(str(given.value))!r:.200})"
            raise BadRow(f"field `{given.field}` has an image{name} that cannot be used: {problem}") from None
        if listed is not None:
            listed.append(ImageFile("", "", None, picture.key))
        # Prompts are held in memory by the thousand, and their images must not be.
        return self._stored(picture) if self.stores else picture

    def describe(self, key: str) -> dict[str, Any]:
        """Return a stored image's path, size and tokens."""
        picture = self._measured(self.store.read(key))
        sizes = {"width": picture.width, "height": picture.height, "tokens": picture.layout.tokens}
        return {"path": self.store.path(key), **sizes}

    def with_paths(self, value: Any) -> Any:
        """Return a row in which the path of its copy in the store stands for each image that was inside."""
        if isinstance(value, dict):
            return {name: self.with_paths(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.with_paths(item) for item in value]
        if isinstance(value, str | bytes) and sources.is_inline(value):
            with contextlib.suppress(BadImage):
                if self.store.has(key := key_of(sources.inline_bytes(value))):
                    return self.store.path(key)
        return value

    def without_store(self, row: Any) -> str:
        """Return a row that has such paths as JSON that is the same wherever the store lies."""
        return json.dumps(row, default=str).replace(json.dumps(self.store.folder)[1:-1], "")

    def _from_file(self, name: str, folder: str, path: str, listed: list[ImageFile] | None) -> Picture:
        """The file is on this disk, or beside a data file in a bucket."""
        if listed is None and not is_url(path):
            return dataclasses.replace(self._measured(sources.read(path)), source=path)
        listed = [] if listed is None else listed
        # Listed first, so that a store that has skipped this row notices when the file is mended.
        listed.append(ImageFile(name, folder, stamp := sources.stamp(path), None))
        picture = self._fetched(path, stamp) if is_url(path) and stamp else self._measured(sources.read(path))
        listed[-1] = listed[-1]._replace(key=picture.key)
        return self._stored(picture) if self.stores else picture

    def _fetched(self, url: str, stamp: sources.Stamp = None) -> Picture:
        """Download it, unless the store has what this URL gave when it had this stamp."""
        note = checksums.digest(url, stamp)
        if isinstance(key := self._recall(note), str) and self.store.has(key):
            return self._measured(self.store.read(key))
        picture = self._measured(sources.read(url))
        self._note(note, picture.key)
        return picture

    def _stored(self, picture: Picture) -> Picture:
        path = self.store.put(picture.key, picture.content())
        return picture if is_url(path) else dataclasses.replace(picture, source=path)

    def _measured(self, content: bytes) -> Picture:
        key = key_of(content)
        if not (size := self._recall(key)):
            size = photos.checked_size(content)
            self._note(key, size)
        width, height = size
        try:
            layout = self.processor.layout(height, width)
        except ValueError as error:
            raise BadImage(f"the model takes none of {width:,} x {height:,} pixels ({error})") from None
        if layout.tokens < KEY_WORDS:
            raise BadImage(f"at {width:,} x {height:,} pixels it gives fewer than {KEY_WORDS} tokens")
        return Picture(key, width, height, content, layout, self)

    def _recall(self, name: str) -> Any:
        if self.stores:
            with contextlib.suppress(OSError, ValueError, TypeError):
                checksum, value = json.loads(Path(self.cache, _NOTES, name[:2], name).read_bytes())
                return value if checksum == checksums.digest(name, value) else None
        return None

    def _note(self, name: str, value: str | Sequence[int]) -> None:
        """A note only saves time, so one that is lost or cut short does no harm."""
        if self.stores:
            with contextlib.suppress(OSError):
                os.makedirs(folder := Path(self.cache, _NOTES, name[:2]), exist_ok=True)
                (folder / name).write_text(json.dumps([checksums.digest(name, value), value]))
