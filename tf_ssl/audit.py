"""Ranks the labels that look wrong, each with the likely class. It changes no label.

  python -m tf_ssl.audit --run_dir=DIR --output=F.csv [--data=SOURCE]

Each image is judged by a linear probe on the run's encoder that has not seen its label.
"""

from tf_ssl.cli import command_line, spreadsheet
from tf_ssl.core.outputs import Output
from tf_ssl.runs.finished import Run
from tf_ssl.workflows.audit import AuditConfig, audit

COLUMNS = ("path", "label", "label_probability", "likely_label", "likely_probability")


@command_line.command
def main(arguments: list[str]) -> int:
    config = AuditConfig.of(command_line.parse(arguments, [AuditConfig], __doc__))
    run, output = Run.open(config.run_dir), Output(config.output, config.overwrite)
    named, rows = spreadsheet.path_writer(output), audit(run, config)
    cells = [(named(path), a, f"{p:.4f}", b, f"{q:.4f}") for path, a, p, b, q in rows]
    spreadsheet.write(output, COLUMNS, cells, "utf-8-sig")
    doubted = sum(row[1] != row[3] for row in rows)
    print(f"Wrote {len(rows):,} labels to {output.path}; the first {doubted:,} look wrong.")
    return 0


if __name__ == "__main__":
    command_line.run(main)
