"""The one rule for all that a command writes to a place of the user's choice.

A file is replaced only if tf_ssl wrote it there and it is unchanged since, or with `overwrite`. To
know that, the digests of what was written are kept in the user's state folder.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, setting


class OverwriteSettings(Settings):
    """Outputs that exist."""

    overwrite: bool = setting(
        "Replace an output that was edited, or that tf_ssl did not write.", False
    )


class Output:
    """A file or folder to write. Making this refuses at once what would be refused at the end.

    Args:
        path: Where it goes.
        overwrite: Replace files whatever they hold. No other file of a folder is ever removed.
        is_folder: The output is a folder, which must hold nothing else.
        files: The files below the folder that will be written, if it may hold others too.
    """

    def __init__(
        self,
        path: Path | str,
        overwrite: bool = False,
        is_folder: bool = False,
        files: Iterable[Path] | None = None,
    ) -> None:
        self.path, self._overwrite = Path(path).expanduser(), overwrite
        self._place, self._files = self.path.resolve(), None if files is None else list(files)
        self._home = self._place if is_folder and self._place.is_dir() else self._place.parent
        kind, is_kind = ("folder", Path.is_dir) if is_folder else ("file", Path.is_file)
        is_free = is_kind(self._place) or not self._place.exists()
        if not (is_free and self._home.is_dir() and os.access(self._home, os.W_OK)):
            raise UsageError(f"Cannot write {path}. Name a {kind} in a folder that exists.")
        self._check()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a place to write to, which becomes the output if the block raises nothing."""
        with storage.scratch(self._home) as folder:
            yield (draft := folder / self._place.name)
            self._check()  # it may have been edited meanwhile
            digests = self._recorded()
            for name in _files_in(draft):
                storage.sync(draft / name)
                digests[name.as_posix()] = _digest(draft / name)
            if draft.is_dir() and self._place.exists():
                for name in _files_in(draft):
                    (self._place / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).replace(self._place / name)
            else:
                draft.replace(self._place)
        with contextlib.suppress(OSError):  # without a record, the next command asks
            self._record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._record.write_text(json.dumps(digests))

    @property
    def _record(self) -> Path:
        name = hashlib.sha256(os.fsencode(self._place)).hexdigest()
        return platformdirs.user_state_path("tf_ssl") / "outputs" / name

    def _recorded(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self._record.read_bytes())
        return {}

    def _check(self) -> None:
        digests = self._recorded()
        for name in () if self._overwrite else self._files or _files_in(self._place):
            file, known = self._place / name, digests.get(name.as_posix())
            if file.is_file() and file.stat().st_size and not (known and known == _digest(file)):
                cause = "was edited since tf_ssl wrote it" if known else "holds something else"
                raise UsageError(
                    f"{self.path / name} {cause}, so it stays. Choose another output, or give "
                    "`overwrite`."
                )


def _files_in(path: Path) -> Iterator[Path]:
    """Yields the names below `path` of its files, or "." if it is one itself."""
    for each in path.rglob("*") if path.is_dir() else [path]:
        name = each.relative_to(path)
        if each.is_file() and not str(name).startswith(storage.SCRATCH_PREFIX):
            yield name


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
