"""decode_image against Pillow, its random crops, and files that are damaged or too large."""

import hashlib
import io
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from common import PRINT_PEAK
from PIL import Image
from reference import joined


def encoded(format, mode="RGB", **options):
    """A smooth picture of 120 × 90 pixels."""
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((120, 90), Image.Resampling.BICUBIC).convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_of_size(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    whole = encoded("PNG")
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


# Each with the most that a value may differ from Pillow's, of 255.
FILES = {
    "png": (encoded("PNG"), 1),
    "palette": (encoded("PNG", "P"), 1),
    "gray png": (encoded("PNG", "L"), 1),
    "alpha": (encoded("PNG", "RGBA"), 1),
    "lossless webp": (encoded("WEBP", lossless=True), 1),
    "webp": (encoded("WEBP"), 6),
    "jpeg": (encoded("JPEG"), 6),
    "progressive": (encoded("JPEG", progressive=True), 6),
    "gray jpeg": (encoded("JPEG", "L"), 6),
    "cmyk": (encoded("JPEG", "CMYK"), 6),
}


@pytest.mark.parametrize(
    ("height", "width", "mode", "crop"),
    [(32, 32, "rgb", "center"), (20, 150, "gray", "center"), (100, 40, "rgba", "none")],
)
def test_pixels_are_close_to_pillow_s(batches, tmp_path, height, width, mode, crop):
    pq.write_table(pa.table({"file": [file for file, _ in FILES.values()]}), tmp_path / "t.parquet")
    call = f"decode_image(file, [{height}, {width}], mode => '{mode}', crop => '{crop}')"
    [found] = batches("-c", f"SELECT {call} FROM 't.parquet'")
    mode = "L" if mode == "gray" else mode.upper()
    for image, (name, (file, tolerance)) in zip(found["file"], FILES.items(), strict=True):
        expected = reference.pixels(io.BytesIO(file), height, width, mode, crop == "center")
        assert image.shape == expected.shape
        assert np.abs(image - expected).max() <= tolerance, name


def test_crops_and_flips_are_drawn_for_each_row_and_epoch(batches, tmp_path):
    # Red is the column and green the row, so the pixels tell which part was taken.
    across, down = np.meshgrid(np.arange(200), np.arange(100))
    Image.fromarray(np.dstack([across, down, down]).astype(np.uint8)).save(tmp_path / "a.png")
    sql = """SELECT decode_image(bytes, 10, crop => 'random', flip => true) AS image
        FROM read_files('a.png'), range(100)"""
    images = joined(batches("-c", sql, "--epochs=2", "--threads=3", "--batch=16"))["image"]
    assert (images[100:] == joined(batches("-c", sql, "--epoch=1", "--threads=1"))["image"]).all()
    assert len({image.tobytes() for image in images}) > 195
    red, green = images[:, 0, 0].astype(int), images[:, 1, :, 0].astype(int)
    widths, heights = (red[:, -1] - red[:, 0]) / 0.9, (green[:, -1] - green[:, 0]) / 0.9
    assert 70 < (widths < 0).sum() < 130
    assert np.abs(np.abs(widths) - heights).max() < 4
    assert 48 < heights.min() < 58 and 94 < heights.max() < 102
    assert red.min() < 12 and red.max() > 188


def test_threads_that_share_a_batch_change_no_pixel_and_no_error(batches, reader):
    sizes = [(120, 90), (33, 200), (16, 16)]
    for number in range(24):
        image = Image.open(io.BytesIO(encoded("PNG"))).resize(sizes[number % 3]).rotate(9 * number)
        image.save(reader.write(f"t/{number:02}.jpg", b""), progressive=number % 5 == 0)
    call = "decode_image(bytes, 24, crop => 'random', flip => true, std => 0.3, id => path)"
    sql = f"SELECT {call} AS image FROM read_files('t/*')"
    # Alone in its batch, an image meets nothing that an earlier one has left.
    alone = joined(batches("-c", sql, "--batch=1", "--threads=1"))["image"]
    for threads in (1, 4):
        assert np.array_equal(joined(batches("-c", sql, f"--threads={threads}"))["image"], alone)
    for name in ("07", "08", "20"):
        reader.write(f"t/{name}.jpg", encoded("JPEG")[:900])
    assert "07.jpg" in reader.error(sql, "--threads=4")


def test_imagenet_s_recipe_on_large_images_keeps_the_limit(program, tmp_path):
    Image.open(io.BytesIO(encoded("PNG"))).resize((2000, 1500)).save(file := io.BytesIO(), "JPEG")
    pq.write_table(pa.table({"jpeg": [file.getvalue()] * 100}), tmp_path / "t.parquet")
    call = "decode_image(jpeg, 224, crop => 'random', filter => 'nearest', mean => 0.5, std => 0.2)"
    sql = f"SELECT {call} AS image FROM 't.parquet' ORDER BY random()"
    flags = ["-c", sql, "--batch=40", "--memory=256MiB", "--threads=16", "--stats=/dev/stdout"]
    command = [sys.executable, "-c", PRINT_PEAK, program, *flags]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == 100 and float(done.stderr.split()[-1]) <= 256


def test_the_snapshot_holds_files_and_not_pixels(reader, tmp_path):
    file = reader.write("a.jpg", FILES["jpeg"][0])
    sql = "SELECT decode_image(bytes, 224) FROM read_files('a.jpg') ORDER BY random()"
    reader.run("-c", sql, "--stats=stats")
    assert (
        0
        < json.loads((tmp_path / "stats").read_text())["snapshot_bytes"]
        < (2 * file.stat().st_size)
    )


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        pytest.param(b"", "not a JPEG, PNG, WebP", id="empty"),
        pytest.param(FILES["png"][0][:900], "cannot be decoded", id="short png"),
        pytest.param(FILES["jpeg"][0][:-500], "cut short", id="short jpeg"),
        pytest.param(FILES["webp"][0][:200], "cannot be decoded", id="short webp"),
        pytest.param(png_of_size(60000, 60000), "60000 × 60000 pixels", id="absurd"),
        pytest.param(png_of_size(10000, 10000), "--memory", id="over the limit"),
    ],
)
def test_a_bad_image_is_named(reader, contents, words):
    reader.write("images/good.png", FILES["png"][0])
    reader.write("images/wrong.png", contents)
    sql = "SELECT decode_image(bytes, 8) FROM read_files('images') ORDER BY random()"
    message = reader.error(sql, "--memory=128MiB")
    assert "wrong.png" in message and words in message


@pytest.mark.parametrize("kind", ["jpeg", "progressive"])
def test_a_jpeg_that_is_cut_anywhere_is_found(reader, tmp_path, kind):
    whole = FILES[kind][0]
    files = [whole, *(whole[:end] for end in range(0, len(whole) - 16, 23))]
    pq.write_table(pa.table({"file": files}), tmp_path / "t.parquet")
    found = reader.columns("SELECT image_info(file).ok AS ok FROM 't.parquet'")
    assert found["ok"] == [True] + [False] * (len(files) - 1)


def test_a_bad_image_in_a_table_is_named_by_its_row(reader, tmp_path):
    files = [FILES["png"][0], b"text"]
    structs = [{"bytes": file, "path": f"{at}.png"} for at, file in enumerate(files)]
    table = pa.table({"id": [70, 71], "file": files, "image": structs})
    pq.write_table(table, tmp_path / "t.parquet")
    for query, name in [
        ("decode_image(file, 8) FROM 't.parquet'", "the image 71"),
        ("decode_image(image.bytes, 8) FROM 't.parquet'", "'1.png'"),
        (
            "decode_image(file, 8) FROM (SELECT file FROM 't.parquet')",
            hashlib.md5(b"text").hexdigest(),
        ),
    ]:
        assert name in reader.error(f"SELECT {query}")


def test_sixteen_bits_are_scaled_with_a_warning(reader):
    Image.fromarray(np.array([[3, 65535]], np.uint16)).save(reader.folder / "mask.png")
    sql = "SELECT decode_image(bytes, [1, 2], mode => 'gray') AS m FROM read_files('mask.png')"
    assert reader.columns(sql) == {"m": [[[[0, 255]]]]}
    assert "16 bits" in reader.messages
