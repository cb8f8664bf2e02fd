"""Image files of every kind, read by training's decoder and by the export's."""

import struct
import tracemalloc
import zlib

import imagecodecs
import keras
import numpy as np
import pillow_heif
import png
import pytest
import tensorflow as tf
import tifffile
from helpers import decoded, difference, pixels, smooth_picture
from PIL import Image
from sklearn.preprocessing import normalize

from tf_ssl import embed, predict
from tf_ssl.data.decoders import decoding, in_graph
from tf_ssl.data.decoders.decoding import UnreadableImage
from tf_ssl.data.spec import InputSpec

pillow_heif.register_heif_opener()  # to write such files; reading them needs no plugin


def read(path):
    return decoding.read_image(path).pixels


def in_the_graph(path):
    return tf.function(in_graph.decode, autograph=False)(tf.constant(path.read_bytes()))


def stored_for(upright, orientation):
    turned = np.rot90(upright, [0, 0, 2, 2, 3, 1, 1, 3][orientation - 1])
    return np.ascontiguousarray(np.fliplr(turned) if orientation in (2, 4, 5, 7) else turned)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_upright(orientation, tmp_path):
    upright = np.asarray(smooth_picture(48, 80))
    stored = stored_for(upright, orientation)
    for suffix in ("jpg", "png", "webp", "tiff", "avif", "heic"):
        exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
        exif[0x010F], exif[0x0112] = "maker", orientation
        exif.endian = "<>"[orientation % 2]
        options = {"jpg": {"quality": 98, "subsampling": 0}}.get(suffix, {})
        Image.fromarray(stored).save(path, exif=exif.tobytes(), **options)
        assert difference(read(path), upright).mean() < 5, suffix
        if suffix in ("jpg", "png"):
            assert difference(in_graph.decode(path.read_bytes()), read(path)).max() <= 1
    tag = (0x0112, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "deep.tif", stored * np.uint16(257), extratags=[tag])
    np.testing.assert_array_equal(read(tmp_path / "deep.tif"), upright)


@pytest.mark.parametrize(
    "metadata",
    [
        {"xmp": b'<x tiff:Orientation="6"/>'},
        {"exif": b"Exif\0\0no TIFF block"},
        {"exif": b"Exif\0\0II*\0"},
    ],
    ids=["XMP alone", "damaged EXIF", "short EXIF"],
)
def test_the_two_decoders_pass_over_the_same_metadata(metadata, tmp_path):
    smooth_picture(16, 24).save(path := tmp_path / "photo.jpg", **metadata)
    assert difference(read(path), in_the_graph(path)).max() <= 1


def by_pypng(path):
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    values, white = np.array(list(rows)).reshape(height, width, -1), 2 ** info["bitdepth"] - 1
    if info["planes"] == 1 and not info["greyscale"]:
        values, white = np.array(info["palette"])[values[..., 0]], 255
    has_alpha = values.shape[-1] in (2, 4)
    opacity = values[..., -1:] / white if has_alpha else 1
    colour = values[..., : values.shape[-1] - has_alpha]
    if "transparent" in info:
        opacity = (colour != info["transparent"]).any(axis=-1, keepdims=True)
    return 255 * (1 - (1 - colour / white) * opacity)


def by_tifffile(path):
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return page.colormap.T[values] / 257
        values = np.atleast_3d(values) * (255 / (2**page.bitspersample - 1))
        return 255 - values if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE else values


def by_tensorflow(path):
    return tf.io.decode_jpeg(path.read_bytes(), channels=3, dct_method="INTEGER_ACCURATE")


@pytest.mark.parametrize(
    ("pattern", "count", "decoder"),
    [("png/*.png", 161, by_pypng), ("tiff/*", 11, by_tifffile), ("jpeg/*/*", 37, by_tensorflow)],
)
def test_real_files_match_an_independent_decoder(pattern, count, decoder, real_data):
    paths = list((real_data / "formats").glob(pattern))
    errors = {path.name: difference(read(path), decoder(path)).max() for path in paths}
    assert len(paths) == count
    assert {name: error for name, error in errors.items() if error > 1.5} == {}


def test_the_eight_exif_files_give_one_picture(real_data):
    first, *others = map(read, sorted((real_data / "formats" / "exif").glob("*.jpg")))
    assert len(others) == 7
    for other in others:  # apart from a printed digit
        assert (difference(first, other) > 40).mean() < 0.01


def test_the_two_decoders_agree_on_real_files(real_data):
    patterns = ("png/*.png", "exif/*.jpg", "jpeg/*/*.jpg")
    paths = [path for pattern in patterns for path in (real_data / "formats").glob(pattern)]
    errors = {p.name: difference(read(p), in_graph.decode(p.read_bytes())).max() for p in paths}
    assert len(errors) > 160
    assert {name: error for name, error in errors.items() if error > 2} == {}


@pytest.mark.parametrize("suffix", ["JPG", "jfif", "webp", "tiff", "bmp", "gif", "avif", "heic"])
def test_common_formats_are_read_under_any_name(suffix, tmp_path):
    picture = smooth_picture(64, 64)
    picture.save(path := tmp_path / f"photo.{suffix}")
    assert difference(read(path.rename(tmp_path / "wrong.png")), picture).mean() < 10


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "bmp", "gif", "avif", "heic"])
def test_a_truncated_file_is_unreadable(suffix, tmp_path):
    smooth_picture(64, 64).save(path := tmp_path / f"photo.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImage):
        read(path)


@pytest.mark.parametrize("white", [255, 65535])
@pytest.mark.parametrize("channels", [2, 4])
def test_ink_on_a_clear_background_stays_visible(white, channels, tmp_path):
    ink = np.zeros((1, 2, channels), np.min_scalar_type(white))
    ink[0, 0, -1] = white
    imagecodecs.imwrite(tmp_path / "ink.png", ink)
    kind = "rgb" if channels == 4 else "minisblack"
    tifffile.imwrite(tmp_path / "ink.tif", ink, photometric=kind, extrasamples=["unassalpha"])
    for image in (*map(read, tmp_path.iterdir()), in_the_graph(tmp_path / "ink.png").numpy()):
        assert image[0, :, 0].tolist() == [0, 255]


def write_deep(path, values):
    if path.suffix == ".png":
        imagecodecs.imwrite(path, values)
    elif path.suffix == ".pgm":
        Image.fromarray(values).save(path)
    else:
        tifffile.imwrite(path, values, photometric="rgb" if values.ndim == 3 else "minisblack")


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white", "is_gray"),
    [
        ("png", "uint16", 0, 65535, True),
        ("png", "uint16", 0, 4095, True),
        ("png", "uint16", 0, 4095, False),
        ("pgm", "uint16", 0, 1023, True),
        ("tif", "uint16", 0, 4095, False),
        ("tif", "uint16", 29000, 31000, True),
        ("tif", "int16", -1024, 3000, True),
        ("tif", "int32", 0, 10**6, True),
        ("tif", "float32", 0, 1, False),
        ("tif", "float64", 0, 255, True),
        ("tif", "float16", -3, 3, True),
    ],
)
def test_deep_images_share_one_scale(suffix, dtype, black, white, is_gray, tmp_path):
    bright = np.array(smooth_picture(16, 16).convert("L" if is_gray else "RGB"))
    bright[0, :2] = np.array([0, 255]).reshape(-1, *[1] * (not is_gray))
    for name, image in {"bright": bright, "dark": bright // 8}.items():
        values = black + (white - black) * (image / 255)
        values = values if "float" in dtype else values.round()
        write_deep(tmp_path / f"{name}.{suffix}", values.astype(dtype))
    data = decoded(tmp_path)
    expected = np.stack([np.atleast_3d(bright), np.atleast_3d(bright // 8)])
    assert difference(data.splits["train"].centres(), expected).max() <= 1
    assert (black, white) in (data.spec.integer_range, data.spec.float_range)


def test_values_that_are_not_finite_do_not_set_the_scale(tmp_path):
    write_deep(tmp_path / "a.tif", np.float32([[np.nan, np.inf], [0.2, 0.6]]))
    assert decoded(tmp_path, 2).splits["train"].centres()[0, ..., 0].tolist() == [
        [0, 255],
        [51, 153],
    ]


def test_a_run_keeps_its_scale_for_every_command(run, tiny, tmp_path):
    for i in range(12):
        (folder := tmp_path / "data" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        write_deep(folder / f"{i}.png", np.uint16(smooth_picture(8, 8, i)) * 16)
    result = run("--method=supervised", tiny, f"--data={tmp_path / 'data'}", "--steps=20")
    assert result.config["integer_range"] == [0, 4095]

    dark = np.array(smooth_picture(8, 8, 99)) // 8
    (tmp_path / "new").mkdir()
    write_deep(tmp_path / "new" / "dark.png", np.uint16(np.round(dark / 255 * 4095)))
    write_deep(tmp_path / "new" / "full.png", np.uint16(smooth_picture(8, 8)) * 257)
    expected = keras.saving.load_model(result.folder / "classifier.keras")(dark[None])
    output = tmp_path / "out.csv"
    predict.main([f"--run_dir={result.folder}", f"--data={tmp_path / 'new'}", f"--output={output}"])
    _, row = output.read_text().splitlines()
    assert float(row.split(",")[-3]) == pytest.approx(np.max(expected), abs=1e-5)

    from_bytes = tf.saved_model.load(result.folder / "saved_model").signatures["from_bytes"]
    served = from_bytes(encoded=[(tmp_path / "new" / "dark.png").read_bytes()])
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="far above"):
        from_bytes(encoded=[(tmp_path / "new" / "full.png").read_bytes()])


def test_from_bytes_and_embed_agree_on_files_of_any_size(run, tmp_path):
    (folder := tmp_path / "images").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for i, size in enumerate([(60, 90), (50, 50), (48, 200), (9, 9), (16, 16)]):
        Image.fromarray(pixels(1, size, i)[0]).save(folder / f"{i}.jpg", exif=exif)
    # Every pixel counts in this encoder, and the mean gray in none.
    layers = [
        keras.Input((16, 16, 3)),
        keras.layers.Rescaling(0.01, -1.275),
        keras.layers.Flatten(),
    ]
    keras.Sequential(layers).save(tmp_path / "flat.keras")
    Image.fromarray(stored_for(np.asarray(smooth_picture(700, 500)), 6)).save(
        folder / "5.jpg", exif=exif
    )
    result = run(f"--encoder={tmp_path / 'flat.keras'}", f"--data={folder}", "--steps=1")
    embed.main([f"--run_dir={result.folder}", f"--data={folder}", f"--output={tmp_path / 'e.npz'}"])
    from_bytes = tf.saved_model.load(result.folder / "saved_model").signatures["from_bytes"]
    served = from_bytes(encoded=[path.read_bytes() for path in sorted(folder.iterdir())])
    with np.load(tmp_path / "e.npz") as arrays:
        cosines = np.sum(normalize(arrays["embeddings"]) * normalize(served["embedding"]), axis=1)
    assert cosines.min() > 0.999


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("side", [25_000, 60_000])
@pytest.mark.filterwarnings("ignore:Image size")
def test_an_image_past_the_limit_is_refused_from_its_header(suffix, side, tmp_path):
    path = tmp_path / f"huge.{suffix}"
    if suffix == "tif":
        tifffile.imwrite(path, np.zeros((8, 8), np.uint16))
        with tifffile.TiffFile(path, mode="r+") as file:
            for tag in ("ImageWidth", "ImageLength"):
                file.pages.first.tags[tag].overwrite(side)
    else:
        smooth_picture(8, 8).save(path)
        content = bytearray(path.read_bytes())
        if suffix == "png":
            content[16:24] = struct.pack(">II", side, side)
            content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        else:
            struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
        path.write_bytes(content)
        with pytest.raises(tf.errors.InvalidArgumentError, match="limit of 500,000,000"):
            in_the_graph(path)
    with pytest.raises(UnreadableImage, match="limit of 500,000,000"):
        read(path)


def test_a_photo_of_200_megapixels_is_read(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "phone.jpg")
    assert (
        decoding.read_image(tmp_path / "phone.jpg", InputSpec(image_size=12)).pixels == 77
    ).all()


def test_other_formats_are_refused_in_the_graph(tmp_path):
    smooth_picture(8, 8).save(tmp_path / "photo.bmp")
    (tmp_path / "empty.png").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(tf.errors.InvalidArgumentError, match="JPEG and PNG"):
            in_the_graph(path)


@pytest.mark.parametrize("ink", [(255, 255, 255), (250, 250, 240), (0, 0, 0), (128, 128, 128)])
def test_ink_of_any_shade_stands_out_in_both_decoders(ink, tmp_path):
    for clear in (0, 255):
        values = np.full((4, 4, 4), (clear, clear, clear, 0), np.uint8)
        values[1, :] = *ink, 255
        values[2, 0] = *ink, 100
        Image.fromarray(values).save(path := tmp_path / "ink.png")
        assert difference(read(path)[0], read(path)[1]).min() > 100
        assert difference(read(path), in_the_graph(path)).max() <= 1


def test_an_alpha_that_was_left_at_zero_hides_nothing(tmp_path):
    Image.fromarray(np.pad(pixels(1)[0], [(0, 0), (0, 0), (0, 1)])).save(path := tmp_path / "a.png")
    for image in (read(path), in_the_graph(path)):
        np.testing.assert_array_equal(image, pixels(1)[0])


@pytest.mark.parametrize(
    ("dtype", "low", "high", "where", "value", "tag"),
    [
        ("float32", 0, 1, np.s_[0, 0], -9999, "-9999"),
        ("float32", 0, 1, np.s_[:20], -9999, None),
        ("float32", 0, 1, np.s_[:], -3.4e38, None),
        ("float64", 0, 1, np.s_[:, :9], -1.7e308, None),
        ("int16", 0, 10_000, np.s_[:20], -999, "-999"),
        ("uint16", 100, 300, np.s_[0, 0], 65535, None),
        ("uint16", 100, 300, np.s_[:20], 65535, None),
        ("uint16", 100, 300, np.s_[5], np.arange(32) * 900 + 2000, None),
    ],
)
def test_hot_pixels_and_missing_data_do_not_set_the_scale(
    dtype, low, high, where, value, tag, tmp_path
):
    stack = np.random.default_rng(0).uniform(low, high, (6, 32, 32)).astype(dtype)
    stack[1, 9, :2] = low, high
    for name in ("clean", "flawed"):
        (tmp_path / name).mkdir()
        for i, values in enumerate(stack):
            tags = [(42113, "s", 0, tag)] if tag else []
            tifffile.imwrite(tmp_path / name / f"{i}.tif", values, extratags=tags)
        stack[0][where] = value
    clean, flawed = (decoded(tmp_path / name, 32) for name in ("clean", "flawed"))
    assert (flawed.spec, flawed.skipped) == (clean.spec, [])


def test_small_bright_objects_do_set_the_scale(tmp_path):
    values = np.random.default_rng(0).integers(95, 105, (64, 64)).astype(np.uint16)
    values[5:8, 5:8], values[20:23, 20:23] = 1000, np.arange(3000, 3900, 100).reshape(3, 3)
    write_deep(tmp_path / "spots.tif", values)
    assert decoded(tmp_path).spec.integer_range == (0, 4095)


def test_deep_files_fill_the_range_of_a_run_that_was_trained_on_8_bits(byol_run, tmp_path):
    def embedded(name, white, *flags):
        (tmp_path / name).mkdir(exist_ok=True)
        for i, image in enumerate(pixels(3) // np.uint8([1, 4, 16])[:, None, None, None]):
            values = (image * (white / 255)).round().astype(np.min_scalar_type(white))
            write_deep(tmp_path / name / f"{i}.png", values)
        output = tmp_path / "out.npz"
        embed.main(
            [f"--run_dir={byol_run}", f"--data={tmp_path / name}", f"--output={output}", *flags]
        )
        with np.load(output) as arrays:
            return arrays["embeddings"]

    expected = embedded("8", 255)
    for bits in (10, 12, 16):
        np.testing.assert_array_equal(embedded(str(bits), 2**bits - 1), expected)
    np.testing.assert_array_equal(embedded("odd", 700, "--integer_range=0,700"), expected)
    from_bytes = tf.saved_model.load(byol_run / "saved_model").signatures["from_bytes"]
    served = from_bytes(encoded=[(tmp_path / "12" / "0.png").read_bytes()])
    np.testing.assert_allclose(served["embedding"][0], expected[0], atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((8, 8, 4), {"photometric": "rgb", "extrasamples": [2]}, "such as infrared"),
        ((8, 8, 4), {"photometric": "rgb", "extrasamples": [0]}, "4 channels"),
        ((8, 8, 2), {"planarconfig": "contig", "extrasamples": [2]}, "such as infrared"),
        ((5, 8, 8), {"planarconfig": "separate"}, "5 channels"),
        ((3, 8, 8), {"imagej": True, "metadata": {"axes": "CYX"}}, "stack of 3"),
        ((2, 8, 8), {"metadata": None}, "stack of 2"),
    ],
)
def test_bands_and_pages_are_refused_by_name_rather_than_dropped(
    dtype, shape, options, reason, tmp_path
):
    values = np.random.default_rng(0).integers(2, 256, shape).astype(dtype)
    options = options if "imagej" in options else {"photometric": "minisblack"} | options
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    with pytest.raises(UnreadableImage, match=reason):
        read(tmp_path / "a.tif")


def test_a_large_deep_image_takes_about_the_memory_of_two_copies_of_it(tmp_path):
    values = np.resize(np.arange(4001, dtype=np.uint16), (4000, 3000, 3))
    write_deep(tmp_path / "large.tif", values)
    tracemalloc.start()
    decoding.read_image(tmp_path / "large.tif", InputSpec(image_size=32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * values.nbytes
