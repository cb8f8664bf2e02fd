"""Makes the task of a request."""

from typing import Any

from tf_ssl.core.errors import UsageError
from tf_ssl.data.listing import digest
from tf_ssl.runs.config import RUNTIME, SOURCES
from tf_ssl.runs.request import Request
from tf_ssl.tasks import classification, few_shot, inputs, pretraining
from tf_ssl.tasks.dense.task import Dense
from tf_ssl.tasks.distillation.task import Distillation
from tf_ssl.tasks.task import Task
from tf_ssl.training import workers
from tf_ssl.training.devices import Devices

_TASKS: dict[str, Any] = {
    "pretraining": pretraining.Pretraining,
    "classification": classification.Classification,
    "few_shot": few_shot.FewShot,
    "distillation": Distillation,
    "dense": Dense,
}
_MAY_DIFFER = (*RUNTIME, *SOURCES, "encoder", "group_by")  # from worker to worker


def make(request: Request, listed: inputs.Listed, devices: Devices) -> Task[Any]:
    task = _TASKS[request.config.entry.family](request, listed, devices)
    lasting = sorted(each for each in task.config.as_dict().items() if each[0] not in _MAY_DIFFER)
    shared = {"training images": task.train.identity, "settings": ascii(lasting).encode()}
    for name, content in shared.items():
        if len(set(workers.from_each(devices.strategy, digest(content) >> 11).flat)) > 1:
            raise UsageError(
                f"The workers have different {name}. Give all of them the same settings and data, "
                "and a `run_dir` that they share."
            )
    return task
