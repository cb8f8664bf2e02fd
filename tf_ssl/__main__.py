"""Self-supervised image learning. Give a command, and --help to see its flags.

tf_ssl COMMAND [FLAGS]        or        python -m tf_ssl.COMMAND [FLAGS]
"""

import ast
import runpy
import sys
from pathlib import Path

COMMANDS = [
    "auto",
    "train",
    "evaluate",
    "predict",
    "embed",
    "similar",
    "export",
    "distill",
    "audit",
    "transfer",
    "tune",
]


def main() -> None:
    if (command := "".join(sys.argv[1:2])) in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"tf_ssl.{command}", run_name="__main__")
    lines = [__doc__]
    for name in COMMANDS:
        source = ast.parse(Path(__file__).with_name(f"{name}.py").read_bytes())
        lines.append(f"  {name:10}{str(ast.get_docstring(source)).splitlines()[0]}")
    if command not in ("", "-h", "--help"):
        print(f"Error: There is no command {command!r}.\n", *lines, sep="\n", file=sys.stderr)
        sys.exit(2)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
