"""Builds a real vLLM that serves on a CPU, for the tests: `python scripts/vllm_rig/build.py 0.33`.

The official wheel has CUDA kernels only, so a few CPU kernels are compiled from the official sdist. The rig is a
venv that borrows torch and flopmeter from the one that runs this script. A finished rig is used again.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import urllib.parse
import urllib.request
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
RIGS = HERE.parents[1] / ".rigs"


def unpack_sdist(version: str, folder: Path) -> Path:
    """pip would build the sdist in order to download it."""
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/vllm/"
    with urllib.request.urlopen(index) as page:
        link = re.search(rf'href="([^"#]*vllm-{re.escape(version)}\.tar\.gz)', page.read().decode())
    if link is None:
        sys.exit(f"{index} lists no sdist of vLLM {version}.")
    archive, _ = urllib.request.urlretrieve(urllib.parse.urljoin(index, link[1]), folder / "vllm.tar.gz")
    with tarfile.open(archive) as sdist:
        sdist.extractall(folder, [member for member in sdist if "/csrc/" in member.name], filter="data")
    return folder / f"vllm-{version}"


def environment(series: str, packages: Path) -> dict[str, str]:
    """What keeps the server on loopback and on the CPU."""
    variables = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1")
    variables |= dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1")
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    groups = {"general": "without_amx"} | ({} if series == "0.33" else {"platform": "name"})
    shutil.copy(HERE / "rig_platform.py", packages)
    (plugin := packages / "rig_platform-1.dist-info").mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Name: rig-platform\nVersion: 1\n")
    entries = (f"[vllm.{group}_plugins]\nrig = rig_platform:{function}\n" for group, function in groups.items())
    (plugin / "entry_points.txt").write_text("".join(entries))
    return variables if "platform" in groups else variables | {"VLLM_TARGET_DEVICE": "cpu"}


def build(series: str) -> Path:
    rig, requirements = RIGS / f"vllm-{series}", HERE / f"requirements-{series}.txt"
    if not requirements.exists():
        sys.exit(f"There is no {requirements.name}. Write one from that release's own, less its GPU packages.")
    if (rig / "environment.json").exists():
        return rig
    venv.create(rig, with_pip=True)
    python, packages = rig / "bin/python", next(rig.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    install = [python, "-m", "pip", "install", "-q", "--no-warn-conflicts"]
    subprocess.run([*install, "-r", requirements], check=True)
    subprocess.run([*install, "--no-deps", "--no-compile", f"vllm=={series}.0"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        source = unpack_sdist(f"{series}.0", Path(folder))
        subprocess.run([python, HERE / "cpu_kernels.py", source, packages / "vllm"], check=True)
    (rig / "environment.json").write_text(json.dumps(environment(series, packages), indent=1))
    return rig


if __name__ == "__main__":
    print(build(sys.argv[1] if len(sys.argv) > 1 else "0.33"))
