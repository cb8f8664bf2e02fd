"""Finds look-alikes, near-duplicates, or the most useful images to label. Prints a CSV.

python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --query=IMAGE
python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --duplicates
python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --to_label=100 [--labeled=SOURCE]
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from tf_ssl import command_line
from tf_ssl.data import sources
from tf_ssl.data.settings import CacheSettings, Ranges
from tf_ssl.errors import UsageError
from tf_ssl.outputs import Output, OverwriteSettings
from tf_ssl.runs import finished, spreadsheet
from tf_ssl.runs.messages import say
from tf_ssl.settings import setting

# For each question: its columns, and the flags that only it reads.
_QUESTIONS = {
    "query": (("query", "path", "similarity"), ["count"]),
    "duplicates": (("group", "path"), ["threshold"]),
    "to_label": (("path", "label"), ["labeled", "seed"]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimilarSettings(OverwriteSettings):
    """Give one of --query, --duplicates and --to_label."""

    run_dir: str = setting("A finished run.")
    data: str = setting("Where to look: a folder of images at any depth, a CSV file or tfds:NAME.")
    query: str | None = setting("An image to find look-alikes of, or a folder of such.", None)
    count: int = setting("Look-alikes for each query.", 10, low=1)
    duplicates: bool = setting("List groups of near-duplicates.", False)
    threshold: float = setting(
        "The similarity from which images are near-duplicates. Lower it to find more.",
        0.9, low=0, high=1,
    )  # fmt: skip
    to_label: int | None = setting(
        "Propose this many images, with a column to fill in.", None, low=1
    )
    labeled: str | None = setting("Images that have labels already, to propose unlike ones.", None)
    seed: int = setting("Fixes the proposal.", 0, low=0, high=2**31 - 1)
    output: str | None = setting("A CSV file to write, in place of standard output.", None)


def main(arguments: list[str]) -> int:
    values = command_line.parse(arguments, [SimilarSettings, Ranges, CacheSettings], __doc__)
    settings, question = SimilarSettings.pick(values), _question(values)
    run, columns = finished.open_run(settings.run_dir), _QUESTIONS[question][0]
    output = Output(settings.output, settings.overwrite) if settings.output else None

    names = [settings.data, *filter(None, (settings.query, settings.labeled))]
    opened, _ = command_line.open_and_start(lambda: [*map(sources.open_whole, names)], values)
    from tf_ssl.runs import prediction  # needs TensorFlow

    embed = prediction.embedder(run)
    pool, *others = (embed(source, values) for source in opened)
    rows = _answer(settings, pool, others, spreadsheet.path_writer(output))
    if output:
        # Excel needs a byte-order mark to hand the names back unharmed.
        spreadsheet.write(output, columns, rows, "utf-8-sig" if settings.to_label else "utf-8")
        print(f"Wrote {len(rows):,} rows to {output.path}")
    else:
        spreadsheet.write_to(sys.stdout, columns, rows)
    return 0


def _question(values: dict[str, Any]) -> str:
    asked = [name for name in _QUESTIONS if values.get(name)]
    if len(asked) != 1:
        raise UsageError(str(SimilarSettings.__doc__))
    for question, (_, flags) in _QUESTIONS.items():
        for flag in (flag for flag in flags if flag in values and question not in asked):
            raise UsageError(f"--{flag} is read only with --{question}. Leave it out.")
    return asked[0]


def _answer(
    settings: SimilarSettings, pool: Any, others: list[Any], named: Callable[[str], str]
) -> list[tuple[str, ...]]:
    from tf_ssl.evaluation import neighbours

    if settings.query:
        found = neighbours.nearest(pool.features, others[0].features, settings.count)
        return [
            (named(query), named(pool.paths[row]), f"{max(cosine, 0):.4f}")
            for query, rows, cosines in zip(others[0].paths, *found, strict=True)
            for row, cosine in zip(rows, cosines, strict=True)
        ]
    if settings.duplicates:
        groups = neighbours.near_duplicates(pool.features, settings.threshold)
        say(f"{sum(map(len, groups)):,} images are in {len(groups):,} groups.")
        return [(str(n), named(pool.paths[row])) for n, g in enumerate(groups, 1) for row in g]
    labeled = others[0].features if others else pool.features[:0]
    rows = neighbours.most_useful(pool.features, settings.to_label or 0, labeled, settings.seed)
    return [(named(pool.paths[row]), "") for row in rows]


if __name__ == "__main__":
    command_line.run(main)
