"""Finds the id that all of a job's ranks share, with no collective. Only the variables named here are read."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import platform
import re
import sys
from dataclasses import replace
from pathlib import PurePath

from flopmeter.live.identity import Identity, this_process

_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Kubernetes names the pods of an Indexed Job "NAME-0", and Kubeflow those of a training job "NAME-worker-0".
_INDEXED_POD = re.compile(r"(.+)-\d+")
_KUBEFLOW_POD = re.compile(r"(.+)-(?:master|worker)-\d+")
_THIS_HOST = ("", "localhost", "127.0.0.1", "::1")


def in_its_job(identity: Identity, launch: str = "") -> Identity:
    """The identity with this process's script and job. `launch` is the same in all of one `flopmeter run`."""
    identity, script = this_process(identity), script_name()
    job = identity.job or identity.labels.get("job") or job_id(script, identity.world_size, launch, identity.run)
    return this_process(replace(identity, job=job, script=script))


def script_name() -> str:
    """The main script's file name or module, without its folder or its arguments."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "")
    # Python takes `__file__` away when the script ends, ahead of the functions at exit.
    file = getattr(main, "__file__", None) or getattr(getattr(main, "__loader__", None), "path", None)
    return module.removesuffix(".__main__") if module not in ("", "__main__") else PurePath(file or "").name


def job_id(script: str, world_size: int, launch: str, own: str) -> str:
    """The user's, the scheduler's or the launcher's id, or else one that is made from what the ranks have in common.

    `own` is this meter's alone, and serves where it has no other ranks.
    """
    named = next(filter(None, map(os.environ.get, ("FLOPMETER_JOB", *_SCHEDULERS))), None) or _kubernetes_job()
    if named:
        return named
    rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if rendezvous != "none" and not _UUID.fullmatch(rendezvous):  # which torchrun makes up, and nobody knows a job by
        return rendezvous
    shared = rendezvous if rendezvous != "none" else _shared_by_ranks(world_size, launch) or own
    digest = hashlib.sha256(shared.encode(errors="replace")).hexdigest()
    return f"{script.removesuffix('.py') or 'job'}-{digest[:6]}"


def _kubernetes_job() -> str:
    """The name of the job that this pod is part of. A pod on its own, as for a notebook, is no job."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return ""
    pattern = _INDEXED_POD if "JOB_COMPLETION_INDEX" in os.environ else _KUBEFLOW_POD
    found = pattern.fullmatch(os.environ.get("HOSTNAME") or platform.node())
    return found[1] if found else ""


def _shared_by_ranks(world_size: int, launch: str) -> str:
    """Some text that is the same on every rank, and as far as can be, different for any other job."""
    if world_size == 1:
        return launch
    if namespace := os.environ.get("PMIX_NAMESPACE"):  # mpirun's
        return namespace
    address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if address not in _THIS_HOST and os.environ.get("LOCAL_WORLD_SIZE") != str(world_size):
        return f"{address}:{port}"
    # Other launchers, such as Lightning's, may start the later ranks from the first.
    have_one_parent = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process() is not None
    return launch or f"{platform.node()}:{port} {os.getppid() if have_one_parent else ''}"
