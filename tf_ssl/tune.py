"""Searches for the augmentation that suits your images, with short runs, and writes a flag file.

  python -m tf_ssl.tune --data=SOURCE --minutes=N --output=F.cfg
  python -m tf_ssl.train --data=SOURCE --flagfile=F.cfg

The default views are always tried. A flag of the views that you give stays as it is. Run it again
to resume.
"""

import time
from typing import TYPE_CHECKING

from tf_ssl import command_line, storage
from tf_ssl.augment.settings import ViewSettings
from tf_ssl.data.settings import CacheSettings, Ranges
from tf_ssl.errors import UsageError
from tf_ssl.outputs import Output
from tf_ssl.runs import request
from tf_ssl.runs.commands import as_flags
from tf_ssl.search.settings import TrialSettings, TuneSettings

if TYPE_CHECKING:
    from tf_ssl.search.study import Finding

_HEADING = "# Views found by tf_ssl.tune."
_OF_THE_SEARCH = ("output", "minutes", "steps", "score", "overwrite")


def main(arguments: list[str]) -> int:
    began = time.monotonic()
    groups = [TuneSettings, TrialSettings, ViewSettings, Ranges, CacheSettings]
    values = command_line.parse(arguments, groups, __doc__)
    settings = TuneSettings.pick(values)
    output = Output(settings.output, settings.overwrite)
    journal = output.path.with_name(f"{output.path.name}.trials")  # read and added to, not replaced
    if journal.is_file() and not b'{"op_code"'.startswith(journal.read_bytes()[:10]):
        raise UsageError(f"{journal} holds something else, so it stays. Choose another --output.")

    given = {name: value for name, value in values.items() if name not in _OF_THE_SEARCH}
    with storage.scratch() as unused:
        asked = request.make(given | {"run_dir": str(unused)})
    from tf_ssl.runs import inputs

    opened = command_line.open_and_start(lambda: inputs.open_sources(asked.values), values)
    from tf_ssl.runs import failures, plan  # needs TensorFlow
    from tf_ssl.search import study

    with failures.explained(made := plan.make(asked, *opened), "Lower --batch_size."):
        finding = study.search(made, settings, journal, began)
    kept = ("method", "group_by", *vars(ViewSettings()))
    fixed = request.absolute({name: given[name] for name in kept if name in given})
    fixed["split_seed"] = given.get("seed", 0)  # the same images are held out, and were never used
    lines = [_HEADING, *(f"# {line}" for line in _describe(finding))]
    with output.writing() as draft:
        draft.write_bytes("\n".join([*lines, *as_flags(finding.policy | fixed), ""]).encode())
    print(
        *_describe(finding), f"Wrote {output.path}: {' '.join(as_flags(finding.policy))}", sep="\n"
    )
    return 0


def _describe(finding: "Finding") -> list[str]:
    show = "{:.1%}".format if finding.score == "labels" else "{:.1f}".format
    tried = f"{finding.trials} trials of {finding.steps:,} steps, scored by {finding.score}"
    lines = [f"{tried}: the best had {show(finding.best)}; the default {show(finding.default)}."]
    if not finding.is_clear:
        lines.append("That is no clear gain, so the default is kept.")
    if finding.score != "labels":
        lines.append("A score without labels can mislead. A few, given as --labeled, are safer.")
    if finding.agreement is not None:
        lines.append(
            f"Spearman's correlation of the score rank with labels: {finding.agreement:.2f}."
        )
    return lines


if __name__ == "__main__":
    command_line.run(main, after_a_stop="Run the same command again to go on.")
