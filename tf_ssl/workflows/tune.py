"""Searches for the augmentation that suits some images, and writes it as a flag file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tf_ssl.augment.settings import ViewSettings
from tf_ssl.core import storage
from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.outputs import Output, OverwriteSettings
from tf_ssl.core.settings import as_flags, setting
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.methods.table import METHODS
from tf_ssl.runs import request
from tf_ssl.workflows import train

if TYPE_CHECKING:
    from tf_ssl.workflows.search.study import Finding

# The settings of a run that the trials take.
OF_TRIALS = {"data", "labeled", "encoder", "image_size", "view_size", "batch_size", "group_by"}
OF_TRIALS |= {
    "framing",
    "channels",
    "devices",
    "seed",
    *ViewSettings.fields(),
    *ReadingSettings.fields(),
}


class TuneSettings(OverwriteSettings):
    """The search."""

    output: str = setting(
        "The flag file to write. The trials are kept beside it, under its name and .trials.",
        required=True,
    )
    method: str = setting(
        "How to learn.",
        "byol",
        choices=[k for k, v in METHODS.items() if v.family == "pretraining"],
    )
    minutes: float = setting(
        "The time for all trials, earlier ones included. Raise it to search on.", 20.0, low=0.01
    )
    steps: int | None = setting(
        "Length of one trial. By default, as much as lets about 20 fit into `minutes`.", None, low=2
    )
    score: str | None = setting(
        "Ranks the trials. The default is labels if there are enough, and otherwise rank.",
        None, choices=("labels", "rank"),
    )  # fmt: skip


def tune(values: Mapping[str, Any], budget: Budget) -> list[str]:
    """Returns what it found, in sentences."""
    settings = TuneSettings.pick(values)
    output = Output(settings.output, settings.overwrite)
    journal = output.path.with_name(f"{output.path.name}.trials")  # read and added to, not replaced
    if journal.is_file() and not b'{"op_code"'.startswith(journal.read_bytes()[:10]):
        raise UsageError(f"{journal} holds something else, so it stays. Choose another `output`.")

    given = {name: value for name, value in values.items() if name in {"method", *OF_TRIALS}}
    with storage.scratch() as unused:
        asked = request.make(given | {"run_dir": str(unused)})
    task = train.make_task(asked)
    from tf_ssl.tasks import steps  # these need TensorFlow
    from tf_ssl.workflows.search import study

    with steps.failures_explained(output.path, task.devices, "Lower `batch_size`."):
        finding = study.search(task, settings, journal, budget)
    kept = given.keys() & {"method", "group_by", "framing", "channels", *ViewSettings.fields()}
    fixed = request.absolute({name: given[name] for name in sorted(kept)})
    fixed["split_seed"] = task.config.seed  # the same images are held out, and were never used
    lines = ["# Views found by tf_ssl.tune.", *(f"# {line}" for line in _describe(finding))]
    with output.writing() as draft:
        draft.write_bytes("\n".join([*lines, *as_flags(finding.policy | fixed), ""]).encode())
    return [*_describe(finding), f"Wrote {output.path}: {' '.join(as_flags(finding.policy))}"]


def _describe(finding: "Finding") -> list[str]:
    show = "{:.1%}".format if finding.score == "labels" else "{:.1f}".format
    tried = f"{finding.trials} trials of {finding.steps:,} steps, scored by {finding.score}"
    lines = [f"{tried}: the best had {show(finding.best)}; the default {show(finding.default)}."]
    if not finding.is_clear:
        lines.append("That is no clear gain, so the default is kept.")
    if finding.score != "labels":
        lines.append("A score without labels can mislead. A few, given as `labeled`, are safer.")
    if finding.agreement is not None:
        lines.append(
            f"Spearman's correlation of the score rank with labels: {finding.agreement:.2f}."
        )
    return lines
