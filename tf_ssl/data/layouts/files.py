"""Lists and reads files. A zip archive counts as a folder, and is read where it is."""

import functools
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet

from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.data.listing import Split

_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "lost+found", "$RECYCLE.BIN"}
_CLUTTER |= {"System Volume Information"}
_ZIP = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_NAMES_ARE_UTF8 = 0x800  # a flag of an archive's member
_MOST_UNPACKED_BYTES = 2_000_000_000


class _Archive(NamedTuple):
    file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]


def names_in(folder: Path) -> list[str]:
    """Returns the path below `folder` of every file at any depth, but hidden ones and clutter.

    A folder's own files come before its subfolders'. Stored runs depend on that order.
    """
    archive, inner = _in_archive(f"{folder}/")
    if archive is None:
        return list(_walk(folder, "", frozenset()))
    names = (name.removeprefix(inner) for name in archive.members if name.startswith(inner))
    kept = (name for name in names if not any(map(_is_clutter, name.split("/"))))
    return sorted(kept, key=lambda name: (name.split("/")[:-1], name))


def is_folder(path: Path) -> bool:
    archive, inner = _in_archive(f"{path}/")
    return any(name.startswith(inner) for name in archive.members) if archive else path.is_dir()


def is_file(path: Path | str) -> bool:
    archive, inner = _in_archive(str(path))
    return inner in archive.members if archive else os.path.isfile(path)  # noqa: PTH113  (any text)


def fetch(path: Path | str) -> Path | bytes:
    """Returns the path, or the content of an archive's member. Failures are `OSError`."""
    archive, inner = _in_archive(str(path))
    if archive is None:
        return Path(path)
    try:
        if archive.members[inner].file_size > _MOST_UNPACKED_BYTES:
            raise ValueError(f"more than the limit of {_MOST_UNPACKED_BYTES:,} bytes unpacked")
        return archive.file.read(archive.members[inner])
    except Exception as error:  # each compression fails in its own way
        is_locked = inner in archive.members and archive.members[inner].flag_bits & 1
        raise OSError("the archive has a password" if is_locked else first_line(error)) from error


def read_bytes(path: Path | str) -> bytes:
    try:
        if not is_file(path):
            raise OSError("it is no file")  # a pipe would never end
        return content if isinstance(content := fetch(path), bytes) else content.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(path: Path | str) -> str:
    return _text_of(read_bytes(path))


def _text_of(content: bytes) -> str:
    guess = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1
    )
    return content.decode(guess["encoding"] or "utf-8", "surrogateescape")


def stamp(path: Path | str) -> tuple[int, ...]:
    """Changes when the file does. A copy can keep the time of writing, but not that of change."""
    archive, inner = _in_archive(str(path))
    try:
        if archive:
            return archive.members[inner].file_size, archive.members[inner].CRC
        status = Path(path).stat()
    except (OSError, KeyError, ValueError):  # reported when the file is read
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def split_of(folder: Path, names: Sequence[str], class_names: Sequence[str | None]) -> Split:
    root = "" if folder == Path() else f"{folder}/"
    return Split(
        root,
        str(folder.resolve()),
        names,
        class_names,
        fetch=lambda i: fetch(root + names[i]),
        stamp=lambda i: stamp(root + names[i]),
        is_files=True,
    )


def _in_archive(path: str) -> tuple[_Archive | None, str]:
    """Splits `photos.zip/cat/1.jpg` into the open archive and the name within it."""
    for match in _ZIP.finditer(path):
        if match.end() < len(path) and is_file(file := path[: match.end()]):
            return _opened(Path(file).absolute(), stamp(file)), path[match.end() + 1 :]
    return None, path


@functools.lru_cache(8)
def _opened(path: Path, _stamp: object) -> _Archive:
    try:
        file = zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is no whole zip archive: {error}. Copy it again.") from error
    members = [each for each in file.infolist() if not each.is_dir()]
    # macOS and Windows write names in their own encoding, which zipfile takes for code page 437.
    if unmarked := [each for each in members if not each.flag_bits & _NAMES_ARE_UTF8]:
        names = _text_of("\n".join(each.filename for each in unmarked).encode("cp437"))
        for member, name in zip(unmarked, names.split("\n"), strict=False):
            member.filename = name
    by_name = {each.filename.replace("\\", "/").removeprefix("./"): each for each in members}
    return _Archive(file, {name.lstrip("/"): each for name, each in by_name.items()})


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real, folders, files = folder.resolve(), [], []
    # A link to a folder above would lead round in a circle, or into another split.
    if any(parent.is_relative_to(real) for parent in above):
        return
    try:
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not _is_clutter(entry.name)):
                # A link that is broken, or leads to itself, is reported when it is read.
                if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_symlink() or entry.is_file():
                    files.append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its access.") from error
    yield from (prefix + name for name in sorted(files))
    for name in sorted(folders):
        yield from _walk(folder / name, f"{prefix}{name}/", above | {real})
