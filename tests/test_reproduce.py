import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from tf_ssl.cli import command_line
from tf_ssl.runs import config as configs

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "reproduce.py"))


@pytest.fixture
def commands(monkeypatch):
    """Stands in for the commands, which have tests of their own; a run scores by its seed."""
    seen = []

    def run(command, **options):
        if command[2] == "tf_ssl.evaluate":
            seen.append(command)
            return SimpleNamespace(stdout=b'{"score": 0.9}')
        values = command_line.parse(command[3:], configs.all_groups(), "")
        configs.check_given(values)
        seen.append(values)
        after = dict.fromkeys(
            ["accuracy", "si", "sd", "ag", "knn", "few_label"], 0.5 + 0.1 * values["seed"]
        )
        Path(values["run_dir"]).mkdir(exist_ok=True)
        summary = {"after": after, "diverged_at_step": None}
        return Path(values["run_dir"], "summary.json").write_text(json.dumps(summary))

    monkeypatch.setattr("subprocess.run", run)
    return seen


@pytest.mark.parametrize("length", [[], ["--reduced"]])
@pytest.mark.parametrize("table", SCRIPT["TABLES"])
def test_a_table_is_valid_and_picks_up_where_it_stopped(table, length, commands, tmp_path, capsys):
    arguments = [table, "--data=images", "--seeds=3", f"--out={tmp_path}", *length]
    arguments += ["--recipe=flags/byol_cifar10.cfg"] * (not SCRIPT["TABLES"][table].recipe)
    SCRIPT["main"](arguments)
    printed = capsys.readouterr().out
    assert (
        "| 90.0 ± 0.0 |" if "SimCLR" in printed or "-shot" in printed else "| 60.0 ± 10.0 |"
    ) in printed

    interrupted = commands[1]
    Path(interrupted["run_dir"], "summary.json").unlink()
    commands.clear()
    SCRIPT["main"](arguments)
    assert commands == [interrupted]
    assert capsys.readouterr().out == printed


def test_equal_compute_gives_the_baseline_four_times_the_steps(commands, tmp_path):
    SCRIPT["main"](
        ["equal_compute", "--data=x", "--seeds=1", f"--out={tmp_path}", "--", "--epochs=2"]
    )
    lengths = [(values["method"], values["epochs"]) for values in commands]
    assert lengths == [("supervised", 2), ("sla", 2), ("supervised", 8)]
