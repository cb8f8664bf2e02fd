"""Reads this process's place among several workers from `TF_CONFIG`. Loads without TensorFlow."""

import json
import os
from typing import NamedTuple

from tf_ssl.errors import UsageError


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
