"""Finds look-alikes, near-duplicates, or the most useful images to label. Prints a CSV.

python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --query=IMAGE
python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --duplicates
python -m tf_ssl.similar --run_dir=DIR --data=SOURCE --to_label=100 [--labeled=SOURCE]
"""

import sys
from typing import Any

from tf_ssl.cli import command_line, spreadsheet
from tf_ssl.core.outputs import Output
from tf_ssl.workflows.use import SimilarConfig, similar


@command_line.command
def main(arguments: list[str]) -> int:
    config = SimilarConfig.of(command_line.parse(arguments, [SimilarConfig], __doc__))
    output = Output(config.output, config.overwrite) if config.output else None
    named = spreadsheet.path_writer(output)
    columns: Any = {
        "query": {"query": named, "path": named, "similarity": "{:.4f}".format},
        "duplicates": {"group": str, "path": named},
        "to_label": {"path": named, "label": str},
    }[config.question]
    rows = [
        [write(cell) for write, cell in zip(columns.values(), (*row, ""), strict=False)]
        for row in similar(config)
    ]
    if output:
        # Excel needs a byte-order mark to hand the names back unharmed.
        spreadsheet.write(output, list(columns), rows, "utf-8-sig" if config.to_label else "utf-8")
        print(f"Wrote {len(rows):,} rows to {output.path}")
    else:
        spreadsheet.write_to(sys.stdout, list(columns), rows)
    return 0


if __name__ == "__main__":
    command_line.run(main)
