"""Finds this process's place among the workers of `TF_CONFIG`, and starts TensorFlow."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tf_ssl.core.errors import UsageError
from tf_ssl.data.spec import TFDS_PREFIX

if TYPE_CHECKING:
    from tf_ssl.training.devices import Devices

Opened = TypeVar("Opened")
STANDARD_ERROR = 2


class Place(NamedTuple):
    workers: int = 1
    is_chief: bool = True


def place() -> Place:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config:
            return Place()
        jobs, kind, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        if set(jobs) - {"chief", "worker"} or int(index) not in range(len(jobs[kind])):
            raise ValueError("it names a task that is no chief or worker of the cluster")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"TF_CONFIG cannot be used ({type(error).__name__}: {error}). Unset it, or follow this "
            'form: {"cluster": {"worker": ["host0:2222", "host1:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from error
    leader = "chief" if "chief" in jobs else "worker"
    return Place(sum(map(len, jobs.values())), (kind, int(index)) == (leader, 0))


def start_tensorflow(
    devices: str = "auto", workers: int = 1, batch_size: int | None = None
) -> "Devices":
    """Loads TensorFlow, and does `devices.set_up`. Checks that need no TensorFlow come before."""
    with _silenced() if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3" else contextlib.nullcontext():
        from tf_ssl.training.devices import set_up

        return set_up(devices, workers, batch_size)


def open_and_start(
    open_data: Callable[[], Opened],
    names: Iterable[str | None],
    devices: str = "auto",
    **options: Any,
) -> tuple[Opened, "Devices"]:
    """Opens the sources of these `names`, and starts TensorFlow.

    A folder comes first, so that a mistake in it is reported at once. TFDS comes second, since it
    runs TensorFlow, after which the devices cannot be changed.
    """
    if any(name and name.startswith(TFDS_PREFIX) for name in names):
        hardware = start_tensorflow(devices, **options)
        return open_data(), hardware
    return open_data(), start_tensorflow(devices, **options)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """TensorFlow's C++ code writes some messages before it reads `TF_CPP_MIN_LOG_LEVEL`."""
    original = os.dup(STANDARD_ERROR)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), STANDARD_ERROR)
    try:
        yield
    finally:
        os.dup2(original, STANDARD_ERROR)
        os.close(original)
