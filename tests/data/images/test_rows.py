"""Rows with images, from the user's files to packed rows."""

import base64
import functools
import http.server
import json
import threading
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import edtrainer
from edtrainer import UserError
from edtrainer.cli.main import main
from edtrainer.data.images.ids import image_ids, images_in, key_of
from edtrainer.data.store.image_rows import pack_with_images
from tests.data.stand_ins import Bucket, serving
from tests.helpers import write_rows
from tests.models.towers.tiny import noise, write_tiny

ASKED, ANSWER = "What?", "Noise."
# The tiny model's processor gives a token to each 4 x 4 pixels.
TEXT = f"user: <|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>{ASKED}</s>assistant: {ANSWER}</s>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture
def photo(tmp_path):
    noise(8, 12).save(tmp_path / "a.png")
    return tmp_path / "a.png"


@pytest.fixture
def prepare(model, tmp_path, photo):
    def prepared(data, **options):
        data = write_rows(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        return edtrainer.prepare_data(model=model, data=data, **options)

    return prepared


def chat(content, **fields):
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": ANSWER}]
    return {"messages": turns, **fields}


def check_is_the_one_example(result):
    [example] = result.iter_examples()
    assert result.decode(example["input_ids"]) == TEXT
    targets = np.compress(example["loss_mask"], example["input_ids"]).tolist()
    assert result.decode(targets).strip() == f"{ANSWER}</s>"
    [image] = example["images"]
    assert (image["width"], image["height"], image["tokens"]) == (12, 8, 6)
    np.testing.assert_array_equal(Image.open(image["path"]), noise(8, 12))


def test_every_spelling_gives_the_same_example(prepare, photo):
    url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    text = {"type": "text", "text": ASKED}
    turns = [{"from": "human", "value": f"<image>{ASKED}"}, {"from": "gpt", "value": ANSWER}]
    rows = {
        "TRL": chat([{"type": "image"}, text], images=["a.png"]),
        "TRL, with no place marked": chat(ASKED, image="a.png"),
        "transformers": chat([{"type": "image", "path": str(photo)}, text]),
        "LLaMA-Factory": {"conversations": turns, "images": ["a.png"]},
        "ms-swift": chat(f"<image>{ASKED}", images=["./a.png"]),
        "OpenAI": chat([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text]),
        "a prompt": {"prompt": ASKED, "completion": ANSWER, "image_path": "a.png"},
    }
    for row in rows.values():
        check_is_the_one_example(prepare([row]))


@pytest.mark.parametrize(
    ("indexes", "widths"),
    [
        ([[None, None], [None]], [8, 12, 16]),
        ([[2, 0], [1]], [16, 8, 12]),
        ([[3, 1], [2]], [16, 8, 12]),
        ([[1, 0], [0]], [12, 8, 16]),
    ],
)
def test_a_part_takes_the_image_at_its_index(prepare, tmp_path, indexes, widths):
    names = [f"{width}.png" for width in sorted(widths)]
    for width in widths:
        noise(8, width).save(tmp_path / f"{width}.png")
    chats = [chat([{"type": "image", "text": None, "index": index} for index in own]) for own in indexes]
    row = {"messages": [turn for each in chats for turn in each["messages"]], "images": names}
    [example] = prepare([row]).iter_examples()
    assert [image["width"] for image in example["images"]] == widths


def test_tables_give_it_too(prepare, photo, tmp_path):
    (table := tmp_path / "rows.csv").write_text(f"scan,question,answer\na.png,{ASKED},{ANSWER}\n")
    check_is_the_one_example(prepare(table, columns={"images": "scan"}))
    with pytest.raises(UserError, match=r"line 2: .*`scan` seems to hold an image(?s:.*)images=scan"):
        prepare(table)

    row = {"question": ASKED, "answer": ANSWER}
    inside = row | {"image": {"bytes": photo.read_bytes(), "path": "elsewhere.png"}}
    pq.write_table(pa.Table.from_pylist([inside]), tmp_path / "rows.parquet")
    check_is_the_one_example(prepare(tmp_path / "rows.parquet"))
    for number, unread in enumerate(["a.png", photo.read_bytes()]):
        pq.write_table(
            pa.Table.from_pylist([row | {"photo": unread}]), table := tmp_path / f"{number}.parquet"
        )
        with pytest.raises(UserError, match="`photo` seems to hold an image"):
            prepare(table)


@pytest.mark.parametrize("suffix", ["bmp", "tiff"])
def test_any_format_may_be_inside_a_row(prepare, suffix, tmp_path):
    noise(8, 12).save(file := tmp_path / f"a.{suffix}")
    check_is_the_one_example(prepare([chat(ASKED, image=base64.b64encode(file.read_bytes()).decode())]))
    pq.write_table(pa.Table.from_pylist([chat(ASKED, image=file.read_bytes())]), tmp_path / "rows.parquet")
    check_is_the_one_example(prepare(tmp_path / "rows.parquet"))


def test_a_pair_may_differ_only_in_its_images(prepare, tmp_path):
    noise(8, 16).save(tmp_path / "b.png")
    result = prepare([chat(f"<image>{ASKED}", images=["a.png"], rejected_images=["b.png"])])
    [pair] = result.iter_examples()
    assert result.decode(pair["chosen"]["input_ids"]) == TEXT
    assert [pair[side]["images"][0]["width"] for side in ("chosen", "rejected")] == [12, 16]


def test_pil_images_train_from_python(model):
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": ASKED, "completion": ANSWER, "image": noise(8, 12)}]
    for data in rows, datasets.Dataset.from_list(rows):
        check_is_the_one_example(edtrainer.prepare_data(model=model, data=data))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(ASKED, image="gone.png"), "there is no file .*gone.png"),
        (chat(ASKED, image="rows.jsonl"), "it is none of JPEG"),
        (chat("<image><image>", images=["a.png"]), "number 2, and its images 1"),
        (chat("<image>", images=["a.png", "a.png"]), "number 1, and its images 2"),
        (chat("<|image_pad|>"), "the model's own token for an image"),
        (chat(ASKED, image="http://127.0.0.1:1/a.png"), "--images.fetch"),
        (chat(ASKED, receipt="data:image/png;base64,AAAA"), "`receipt` seems to hold an image"),
        (chat(ASKED, photo="gone.png"), "`photo` seems to hold an image"),
        (chat("<img>a.png</img>"), "<img>a.png</img>, which is not read"),
        (chat("In <bbox>?", image="a.png", objects={"bbox": [[1, 2, 3, 4]]}), "in place of <bbox>"),
        (chat(ASKED, video="a.mp4"), "a sound or a video"),
    ],
)
def test_a_bad_row_is_named_or_skipped(prepare, row, cause):
    rows = [chat(ASKED, image="a.png"), row]
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        prepare(rows)
    check_is_the_one_example(prepare(rows, on_bad_row="skip"))


def test_an_address_is_fetched_only_with_the_flag(prepare, tmp_path):
    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    asked = []
    handler = functools.partial(Files, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [chat(ASKED, image=f"http://127.0.0.1:{server.server_port}/a.png")]
        with pytest.raises(UserError, match=r"--images\.fetch"):
            prepare(rows)
        assert not asked
        check_is_the_one_example(prepare(rows, images={"fetch": True}))
        server.shutdown()


def test_a_changed_or_mended_file_is_read_again(prepare, photo, tmp_path):
    def sizes():
        result = prepare(data, on_bad_row="skip")
        return [each["images"][0]["width"] for each in result.iter_examples()]

    data = write_rows(tmp_path / "rows.jsonl", [chat(ASKED, image="a.png"), chat(ASKED, image="b.png")])
    assert sizes() == [12]
    noise(8, 20).save(tmp_path / "b.png")
    assert sizes() == [12, 20]
    noise(8, 16).save(photo)
    assert sizes() == [16, 20]


def test_an_image_that_is_replaced_in_a_bucket_is_read_again(prepare, photo, monkeypatch):
    def width():
        [example] = prepare("gs://bucket/set/rows.jsonl").iter_examples()
        return example["images"][0]["width"]

    with serving(Bucket) as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        bucket.objects["set/rows.jsonl"] = json.dumps(chat(ASKED, image="scans/a.png")).encode()
        bucket.objects["set/scans/a.png"] = photo.read_bytes()
        assert (width(), width()) == (12, 12)
        assert bucket.downloads.count("set/scans/a.png") == 1
        noise(8, 16).save(photo)
        bucket.objects["set/scans/a.png"] = photo.read_bytes()
        assert width() == 16


@pytest.mark.parametrize(("on_disk", "in_row"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_name_is_found_however_its_accents_are_stored(prepare, photo, on_disk, in_row):
    photo.rename(photo.with_name(unicodedata.normalize(on_disk, "café.png")))
    check_is_the_one_example(prepare([chat(ASKED, image=unicodedata.normalize(in_row, "café.png"))]))


def test_truncation_cuts_no_image(prepare, tmp_path):
    noise(20, 20).save(tmp_path / "b.png")
    turns = [*chat("<image>")["messages"], *chat("<image>")["messages"]]
    rows = [{"messages": turns, "images": ["a.png", "b.png"]}]
    [whole] = prepare(rows).iter_examples()
    first_turn = len("user: ") + 8 + 1 + len(f"assistant: {ANSWER}") + 1
    assert [image["tokens"] for image in whole["images"]] == [6, 25]
    # The limit lies inside the second image.
    assert prepare(rows, seq_len=first_turn + 20, on_long="truncate").tokens == first_turn


def test_max_pixels_bounds_the_tokens(prepare, tmp_path):
    noise(40, 40).save(tmp_path / "b.png")
    for options, tokens in ({}, 25), ({"max_pixels": 256}, 16):
        [example] = prepare([chat(ASKED, image="b.png")], images=options).iter_examples()
        assert example["images"][0]["tokens"] == tokens


def test_the_data_command_shows_each_images_size_and_tokens(model, photo, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [chat(ASKED, image="a.png"), chat("Only text")])
    command = ["data", "--model", str(model), "--data", str(data)]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "<|vision_start|><|image_pad|>x6<|vision_end|>" in shown
    assert "image 1: 12 x 8 pixels, 6 tokens" in shown and "1 image, of 6 tokens on average" in shown
    assert main([*command, "--json"]) == 0
    assert [len(json.loads(line)["images"]) for line in capsys.readouterr().out.splitlines()] == [1, 0]


def test_ids_spell_their_images_key_wherever_they_lie():
    random = np.random.default_rng(0)
    keys = [key_of(random.bytes(8)) for _ in range(200)]
    counts = random.integers(4, 30, len(keys))
    parts = [
        np.append(random.integers(0, 2**20, random.integers(3)), image_ids(key, count))
        for key, count in zip(keys, counts, strict=True)
    ]
    found = images_in(np.concatenate(parts))
    assert [(each.key, len(each.places)) for each in found] == list(zip(keys, counts, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_packed_rows_are_full_and_share_the_images_evenly(seed):
    random = np.random.default_rng(seed)
    images = random.integers(16, 200, 400) * (random.random(400) < random.uniform(0.2, 1))
    lengths = images + random.integers(10, 150, 400)
    rows = pack_with_images(lengths, images, 2048)
    tokens, shown = np.bincount(rows, lengths), np.bincount(rows, images)
    assert tokens.min() > 0 and tokens.max() <= 2048
    assert shown.max() <= 2048 * images.sum() / lengths.sum() + images.max()
    assert tokens.mean() / 2048 > 0.85
