"""The cache of decoded images never changes what is read, whatever happens to it."""

import os

import numpy as np
import pytest
from helpers import decoded, pixels, write_images
from PIL import Image

from tf_ssl.core.errors import UsageError
from tf_ssl.data import store

IMAGE_BYTES = 16 * 16 * 3


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images", 40)


@pytest.fixture
def reads(monkeypatch):
    """The files that are decoded."""
    names, read_image = [], store.read_image
    monkeypatch.setattr(
        store, "read_image", lambda path, *rest: names.append(path.name) or read_image(path, *rest)
    )
    return names


def load(folder, **settings):
    return decoded(folder, cache_dir=str(folder.parent / "cache"), **settings).splits["train"]


def cache_size(folder):
    return sum(path.stat().st_size for path in (folder.parent / "cache").glob("*"))


def test_only_new_and_changed_files_are_decoded_again(folder, reads):
    load(folder)
    reads.clear()
    changed, times = folder / "007.png", (folder / "007.png").stat()
    Image.fromarray(pixels(1, 16, seed=5)[0]).save(changed)
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` leaves it
    assert changed.stat().st_size == times.st_size
    (folder / "003.png").rename(folder / "new.png")
    images = load(folder)
    assert sorted(reads) == ["007.png", "new.png"]
    expected = [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())]
    np.testing.assert_array_equal(images.centres(), expected)


@pytest.mark.parametrize("room", [0, 1, 15, 100])
def test_what_does_not_fit_streams_with_the_same_pixels(room, tmp_path):
    folder = write_images(tmp_path / "images", 20)
    for i, image in enumerate(pixels(20, (30, 41), seed=1)):
        Image.fromarray(image).save(folder / f"{i:03}b.jpg")
    rows, places = np.random.default_rng(0).permutation(40), np.linspace(0, 0.99, 40)
    images = load(folder, cache_gb=room * IMAGE_BYTES / 1e9)
    assert cache_size(folder) <= room * IMAGE_BYTES
    assert (images.store.streamed == 0) == (room == 100)
    roomy = load(folder)
    assert roomy.store.streamed == 0
    np.testing.assert_array_equal(images.windows(rows, places), roomy.windows(rows, places))


def test_a_set_in_use_takes_room_only_from_its_own_cache(folder, tmp_path):
    room = 50 * IMAGE_BYTES / 1e9
    in_use = load(folder, cache_gb=room)
    beside = load(write_images(tmp_path / "beside", 40), cache_gb=room)
    elsewhere = load(write_images(tmp_path / "other" / "images", 40), cache_gb=room)
    assert [each.store.streamed > 0 for each in (in_use, beside, elsewhere)] == [False, True, False]


def test_the_least_recently_used_set_makes_room(tmp_path, reads):
    folders = [write_images(tmp_path / name, 40, seed=i) for i, name in enumerate("abc")]
    for name in (0, 1, 0, 2):
        assert load(folders[name], cache_gb=100 * IMAGE_BYTES / 1e9).store.streamed == 0
        assert cache_size(folders[0]) <= 100 * IMAGE_BYTES
    reads.clear()
    load(folders[0])
    assert not reads
    load(folders[1])
    assert len(reads) == 40


@pytest.mark.parametrize("seed", range(8))
def test_a_write_can_be_cut_off_anywhere(seed, folder):
    expected, rng = load(folder).centres(), np.random.default_rng(seed)
    for path in (folder.parent / "cache").glob("*[xs]"):
        content = path.read_bytes()[: rng.integers(path.stat().st_size)]
        path.unlink()
        path.write_bytes(content)
    for _ in range(2):
        np.testing.assert_array_equal(load(folder).centres(), expected)


def test_a_cache_that_cannot_be_made_is_done_without(folder):
    data = decoded(folder, cache_dir=str(folder / "000.png" / "cache"))
    assert "cannot be written" in data.notes[0]
    np.testing.assert_array_equal(data.splits["train"].centres(), pixels(40, 16))


def test_a_streamed_file_that_changes_is_named(folder):
    images = load(folder, cache_gb=0)
    write_images(folder, 1, seed=9)
    with pytest.raises(UsageError, match=r"000\.png changed while it was in use"):
        images.centres()


def test_only_its_owner_can_read_what_is_kept_in_a_folder_that_exists(folder):
    (cache := folder.parent / "cache").mkdir(0o755)
    (cache / "decoded-0123456789abcdef.pixels").write_text("of version 0.1.0")
    load(folder)
    (folder / "000.png").unlink()
    load(folder)
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}
    assert not list(cache.glob("decoded-*.pixels"))


@pytest.mark.parametrize("change", ["deleted", "painted over"])
def test_an_image_that_is_gone_leaves_every_entry(change, tmp_path, reads):
    def is_kept():
        return any(secret in path.read_bytes() for path in (tmp_path / "cache").iterdir())

    folder, secret = write_images(tmp_path / "images" / "a", 40), pixels(40, 16)[7].tobytes()
    settings = {"cache_dir": str(tmp_path / "cache")}
    in_use = decoded(folder.parent, **settings).splits["train"]
    decoded(folder, **settings)
    decoded(folder / "..", 8, **settings)
    assert is_kept()
    (folder / "007.png").unlink()
    if change != "deleted":
        Image.new("RGB", (16, 16)).save(folder / "007.png")
    reads.clear()
    images = decoded(folder.parent, **settings).splits["train"]
    assert not is_kept()
    assert len(list((tmp_path / "cache").glob("*.pixels"))) == 1
    assert len(reads) == (change != "deleted")
    expected = [np.asarray(Image.open(path)) for path in sorted(folder.iterdir())]
    np.testing.assert_array_equal(images.centres(), expected)
    np.testing.assert_array_equal(in_use.centres(), pixels(40, 16))
