"""Installs the project as users do, with no extras, and runs it from outside the checkout."""

import importlib.metadata
import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MODEL = "import torch\ndef build():\n    return torch.nn.Linear(6, 10), (torch.ones(4, 6),)\n"


def required(requirements, found):
    for requirement in map(Requirement, requirements):
        name = requirement.name.lower().replace("_", "-")
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            is_new, found[name] = name not in found, importlib.metadata.distribution(name)
            further = [Requirement(text) for text in found[name].requires or ()] if is_new else []
            wanted = (
                r
                for r in further
                if not r.marker or any(r.marker.evaluate({"extra": e}) for e in ("", *requirement.extras))
            )
            required([str(r).partition(";")[0] for r in wanted], found)
    return found


def bare_venv(folder):
    """It has links to the required packages alone, since torch is too large to install again."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for distribution in required(importlib.metadata.requires("flopmeter"), {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return packages


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_counts_and_measures_with_no_extras(tmp_path, source):
    packages, pip = bare_venv(tmp_path / "venv"), [sys.executable, "-m", "pip", "-q"]
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        target = next(tmp_path.glob("flopmeter-*.whl"))
    subprocess.run([*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-deps", target], check=True)
    (tmp_path / "model.py").write_text(MODEL)

    def flopmeter(*arguments):
        return subprocess.run(
            [tmp_path / "venv/bin/flopmeter", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    counted = flopmeter("count", "model.py:build", "--json", "--on", "h100", "--html", "page.html")
    assert counted.returncode == 0, counted.stderr
    assert json.loads(counted.stdout)["totals"]["macs"] == 4 * 6 * 10
    assert "Roofline of H100" in (tmp_path / "page.html").read_text()
    assert (packages / "flopmeter/py.typed").exists()
    assert json.loads(flopmeter("measure", "model.py:build", "--json", "--peak", "h100").stdout)["mfu"] > 0
    for arguments, extra in (
        (["count", "torchvision:resnet50"], "models"),
        (["count", "model.py:build", "--on", "h100", "--roofline", "plot.svg"], "plot"),
        (["run", "--prometheus", "9400", "model.py"], "prometheus"),
    ):
        assert f"flopmeter's {extra} extra" in flopmeter(*arguments).stderr
