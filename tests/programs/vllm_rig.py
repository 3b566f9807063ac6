"""The real vLLM that scripts/vllm_rig/build.py builds. VLLM_RIG chooses its version."""

import concurrent.futures
import contextlib
import json
import os
from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from programs.servers import fetch, free_port, running, wait_for

ROOT = Path(__file__).parents[2]
SERIES = os.environ.get("VLLM_RIG", "0.33")
FOLDER = ROOT / f".rigs/vllm-{SERIES}"
PYTHON = FOLDER / "bin/python"
MISSING = f"there is no vLLM rig: run scripts/vllm_rig/build.py {SERIES}"
METERED = ["--scheduler-cls", "flopmeter.integrations.vllm.Scheduler"]
SMALL = (
    "--host 127.0.0.1 --dtype bfloat16 --enforce-eager --max-model-len 256 --max-num-seqs 8 "
    "--max-num-batched-tokens 64 --block-size 32 --kv-cache-memory-bytes 100000000"
)


def is_built():
    return (FOLDER / "environment.json").exists()


def environment(**more):
    own = json.loads((FOLDER / "environment.json").read_text())
    return os.environ | own | {"PYTHONPATH": str(ROOT / "tests/integrations/vllm")} | more


class Server:
    def __init__(self, model, port, log):
        self.model, self.url, self.log = model, f"http://127.0.0.1:{port}", log

    def complete(self, prompt, tokens, **options):
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return json.loads(fetch(f"{self.url}/v1/completions", json.dumps(body | options).encode()))

    def complete_together(self, prompts, tokens):
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, tokens), prompts))

    def metrics(self):
        sums = Counter()
        for family in text_string_to_metric_families(fetch(f"{self.url}/metrics")):
            for sample in family.samples:
                sums[sample.name] += sample.value
        return sums


@contextlib.contextmanager
def serving(model, folder, *options, **variables):
    server = Server(model, port := free_port(), folder / "server.log")
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", str(port), *SMALL.split(), *options]
    with running(command, server.log, environment(**variables)) as process:
        wait_for(lambda: process.poll() is not None or fetch(f"{server.url}/health") == "", 400)
        assert process.poll() is None, server.log.read_text()[-6000:]
        yield server
