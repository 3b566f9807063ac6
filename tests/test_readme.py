import re
from pathlib import Path

from click.testing import CliRunner

from flopmeter.cli.main import main

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_python_example_runs(capsys):
    exec("\n".join(blocks("python")), {})
    assert "Every op is accounted for" in capsys.readouterr().out


def test_the_printed_report_is_current():
    assert CliRunner().invoke(main, ["count", "torchvision:resnet50", "--depth", "1"]).stdout == blocks("text")[0]
