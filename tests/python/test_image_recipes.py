"""decode_image's recipes against torchvision and Pillow, and image_info."""

import io
import random

import numpy as np
import pyarrow as pa
import pytest
import sql_loader
import torch
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import functional

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FILTERS = ["bilinear", "bicubic", "lanczos", "nearest"]


def picture(width=121, height=90, seed=0):
    coarse = np.random.default_rng(seed).integers(30, 226, (12, 16, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def batch_of(columns, files, **settings):
    tables = {"t": pa.table(files if isinstance(files, dict) else {"b": files})}
    [batch] = sql_loader.Loader(f"SELECT {columns} FROM t", tables=tables, batch=9999, **settings)
    return batch


def decoded(options, *files):
    return batch_of(f"decode_image(b, {options}) AS x", files)["x"]


def planes(image):
    return functional.pil_to_tensor(image).numpy().astype(int)


def places(width, height):
    """An image whose pixels say where they are."""
    return Image.fromarray(np.arange(width * height, dtype="uint16").reshape(height, width))


@pytest.mark.parametrize("filter", FILTERS)
def test_resize_and_center_crop(filter):
    rng, mode = random.Random(filter), transforms.InterpolationMode(filter)
    for _ in range(25):
        image = picture(rng.randint(8, 200), rng.randint(8, 200), rng.randrange(9))
        if rng.random() < 0.3:
            image = image.point(lambda level: level % 2 * 255)
        size = [rng.randint(4, 48), rng.randint(4, 48)]
        side = max(size) + rng.choice([0, 1, 8])
        expected = transforms.Resize(side, mode)(image)
        if filter in ("bicubic", "lanczos"):
            # Versions of Pillow differ in which axis they take first.
            narrowed = functional.resize(image, [image.height, expected.width], mode)
            expected = functional.resize(narrowed, expected.size[::-1], mode)
        expected = transforms.CenterCrop(size)(expected)
        [found] = decoded(f"{size}, resize => {side}, filter => '{filter}'", saved(image))
        assert np.abs(found - planes(expected)).max() <= (filter != "nearest"), (
            image.size,
            size,
            side,
        )


def test_normalising():
    recipe = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
    expected = transforms.Compose([*recipe, transforms.Normalize(MEAN, STD)])(picture())
    [found] = decoded(f"32, resize => 40, mean => {MEAN}, std => {STD}", saved(picture()))
    assert found.dtype == np.float32 and np.abs(found - expected.numpy()).max() < 1.01 / 255 / min(
        STD
    )
    [exact] = decoded(f"[90, 121], mean => {MEAN}, std => {STD}", saved(picture()))
    assert (exact == functional.normalize(functional.to_tensor(picture()), MEAN, STD).numpy()).all()


@pytest.mark.parametrize("size", [(60, 45), (64, 9)])
def test_random_resized_crops_are_torchvisions_and_a_mask_shares_them(size):
    count, (width, _), image = 1500, size, picture(*size)
    options = "64, crop => 'random', min_area => 0.08, aspect => [0.75, 1.3333333], flip => true"
    options += ", draw => 'a'"
    files = {"b": [saved(image)] * count, "m": [saved(places(*size))] * count}
    batch = batch_of(
        f"decode_image(b, {options}) AS x, decode_image(m, {options}, mode => 'index') AS m", files
    )
    boxes, flips = [], 0
    for number, (found, [mask]) in enumerate(zip(batch["x"], batch["m"], strict=True)):
        (top, left), (bottom, right) = divmod(mask.min(), width), divmod(mask.max(), width)
        boxes.append(box := [int(it) for it in (top, left, bottom - top + 1, right - left + 1)])
        flips += (is_flipped := mask[0, 0] > mask[0, -1])
        if number < 60:
            turn = functional.hflip if is_flipped else lambda it: it
            assert (
                np.abs(found - planes(turn(functional.resized_crop(image, *box, [64, 64])))).max()
                <= 1
            )
            nearest = functional.resized_crop(
                places(*size), *box, [64, 64], transforms.InterpolationMode.NEAREST
            )
            assert (mask == np.asarray(turn(nearest))).all()
    torch.manual_seed(0)
    theirs = [
        transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        for _ in range(count)
    ]
    for ours, theirs in zip(np.array(boxes).T, np.array(theirs).T, strict=True):  # noqa: B020
        # Kolmogorov and Smirnov's distance, at a level of about one in a thousand.
        assert max(abs((ours <= it).mean() - (theirs <= it).mean()) for it in range(65)) < 0.07
    assert abs(flips / count - 0.5) < 0.05


def test_a_random_crop_after_a_resize_reaches_every_place():
    found = batch_of(
        "decode_image(b, 4, resize => 6, crop => 'random', mode => 'index') AS x",
        [saved(places(7, 6))] * 300,
    )["x"]
    assert set(found[:, 0, 0, 0]) == {7 * top + left for top in range(3) for left in range(4)}


def test_frames_share_a_named_draw_in_a_view_too_and_other_names_do_not():
    call = "decode_image({}, 8, crop => 'random', flip => true{})".format
    columns = [
        call("[b, b]", ", draw => 'a'"),
        call("b", ", draw => 'a'"),
        call("b", ", draw => 'b'"),
        call("[b, b]", ""),
    ]
    named = ", ".join(f"{it} AS x{n}" for n, it in enumerate(columns))
    sql = f"WITH v AS (SELECT {named} FROM t) SELECT * FROM v ORDER BY random()"
    loader = sql_loader.Loader(sql, tables={"t": pa.table({"b": [saved(picture())] * 9})})
    [first], [second] = loader, loader
    assert (first["x0"] == first["x1"][:, None]).all() and (first["x1"] != first["x2"]).any()
    assert (first["x3"][:, 0] != first["x3"][:, 1]).any() and (first["x1"] != second["x1"]).any()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG", "TIFF"])
def test_exif_turns_an_image_upright(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(picture(), format, exif=exif, lossless=True, subsampling=0)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        [found] = decoded(f"{[expected.height, expected.width]}, exif => true", file)
        assert np.abs(found - planes(expected)).max() <= (4 if format == "JPEG" else 0)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("BMP", "RGB", {}),
        ("BMP", "P", {}),
        ("GIF", "P", {}),
        ("TIFF", "RGB", {}),
        ("TIFF", "L", {"compression": "tiff_lzw"}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "1", {"compression": "group4"}),
    ],
)
def test_other_formats(format, mode, options):
    file = saved(picture().convert(mode), format, **options)
    [found] = decoded("[90, 121]", file)
    assert np.abs(found - planes(Image.open(io.BytesIO(file)).convert("RGB"))).max() <= (
        mode == "CMYK"
    )


def test_masks_keep_their_numbers_and_other_values_of_16_bits_are_scaled():
    for bits in (1, 2, 4, 8):
        classes = np.random.default_rng(0).integers(0, 1 << bits, (5, 7), np.uint8)
        (mask := Image.fromarray(classes)).putpalette(np.random.default_rng(0).bytes(3 << bits))
        assert (decoded("[5, 7], mode => 'index'", saved(mask, bits=bits)) == classes).all()
    deep = np.array([[0, 128, 129, 65535]], "uint16")
    for format in ("PNG", "TIFF"):
        file = saved(Image.fromarray(deep), format)
        assert (decoded("[1, 4], mode => 'index'", file) == deep).all()
        with pytest.warns(sql_loader.LoaderWarning, match="16 bits"):
            assert (decoded("[1, 4], mode => 'gray'", file) == np.round(deep / 257)).all()
    with pytest.raises(sql_loader.DataError, match="it has colours"):
        decoded("4, mode => 'index'", saved(picture()))


@pytest.mark.parametrize(
    "options",
    [
        "resize => 7",
        "resize => 9, crop => 'none'",
        "aspect => [1, 2]",
        "std => 0",
        "mean => [1, 2]",
        "mode => 'index', mean => 0",
        "filter => 'box'",
        "draw => 1",
    ],
)
def test_options_that_make_no_recipe_are_refused(options):
    with pytest.raises(sql_loader.SpecError, match=options.split(" =>")[0]):
        decoded(f"8, {options}", saved(picture()))


def broken_in_the_middle(jpeg):
    return jpeg[: len(jpeg) // 2] + jpeg[-len(jpeg) // 4 :]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_with_a_piece_missing_is_an_error(progressive):
    for seed in range(10):
        whole = saved(picture(seed=seed), "JPEG", progressive=progressive)
        with pytest.raises(sql_loader.DataError, match="cannot be decoded"):
            decoded("8", broken_in_the_middle(whole))
    # Neither of these harms a pixel.
    padded = whole[:20] + bytes(9) + whole[20:] + b"a trailer"
    assert (decoded("8", padded) == decoded("8", whole)).all()


def test_image_info():
    jpeg = saved(picture(), "JPEG")
    files = [jpeg, saved(picture(5, 6).convert("L")), broken_in_the_middle(jpeg), b"text", None]
    batch = batch_of("image_info(b) AS i", files, nulls="mask")
    assert batch["i__ok"].tolist() == [True, True, False, False, False]
    assert batch["i__width"].tolist() == [121, 5, 121, 0, 0] and batch["i__width__valid"].sum() == 3
    assert batch["i__channels"].tolist()[:2] == [3, 1] and batch["i__format"][:2] == ["jpeg", "png"]


@pytest.mark.parametrize(
    ("sql", "decodes"),
    [
        ("SELECT image_info(b).width AS x FROM t", False),
        (
            "WITH v AS (SELECT image_info(b) AS i FROM t)"
            " SELECT i.width AS x FROM v WHERE i.height > 1",
            False,
        ),
        (
            "WITH v AS (SELECT image_info(b) AS i FROM t) SELECT i.width AS x FROM v WHERE i.ok",
            True,
        ),
        ("WITH v AS (SELECT image_info(b) AS i FROM t) SELECT * FROM v", True),
        ("SELECT count(*) AS x FROM (SELECT DISTINCT image_info(b) FROM t)", True),
        ("SELECT array_agg(image_info(b))[1]['ok'] AS x FROM t", True),
        ("SELECT (SELECT image_info(b) FROM t)['ok'] AS x", True),
        ("CREATE TABLE v AS SELECT image_info(b) AS i FROM t; SELECT i.ok FROM v", True),
    ],
)
def test_only_ok_pays_for_the_pixels(sql, decodes):
    tables = {"t": pa.table({"b": [saved(Image.new("1", (9000, 9000)))]})}
    loader = sql_loader.Loader(sql, tables=tables, memory="128MiB")
    if decodes:
        with pytest.raises(sql_loader.MemoryLimitError, match="9000 × 9000"):
            list(loader)
    else:
        assert [batch["x"].tolist() for batch in loader] == [[9000]]
