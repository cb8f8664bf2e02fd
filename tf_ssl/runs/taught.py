"""Which images' labels an encoder has been taught, so that no later score rests on them."""

from pathlib import Path

import numpy as np

from tf_ssl import storage
from tf_ssl.runs import directory


def taught_to(encoder: str) -> np.ndarray:
    """Returns the digests of the images whose labels a run's encoder, or its start, was taught."""
    path = Path(encoder)
    records = {
        "encoder.keras": directory.TRAINED_ON,
        directory.START_ENCODER: directory.START_TRAINED_ON,
    }
    record = path.with_name(records[path.name]) if path.name in records else None
    return np.load(record) if record and record.exists() else np.zeros(0, np.uint64)


def record_taught(before: np.ndarray, own: np.ndarray, run_dir: Path) -> None:
    lists = {directory.START_TRAINED_ON: before, directory.TRAINED_ON: np.union1d(before, own)}
    for name, digests in lists.items():
        if len(digests) and not (run_dir / name).exists():
            with storage.replacing(run_dir / name) as file:
                np.save(file, digests)
