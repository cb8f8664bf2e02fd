"""Writes a run's classifier, or else its encoder, as a file to ship, and checks that file.

python -m tf_ssl.export --run_dir=DIR --format=saved_model|litert|onnx --output=PATH [--int8]
"""

from tf_ssl.cli import command_line
from tf_ssl.workflows.use import ExportConfig, export


@command_line.command
def main(arguments: list[str]) -> int:
    print(export(ExportConfig.of(command_line.parse(arguments, [ExportConfig], __doc__))))
    return 0


if __name__ == "__main__":
    command_line.run(main)
