"""The vLLM plugin: `vllm serve MODEL --scheduler-cls flopmeter.integrations.vllm.Scheduler`."""

from __future__ import annotations

from typing import Any


def Scheduler(*args: Any, **kwargs: Any) -> Any:
    """vLLM's own scheduler, asynchronous where it would be, with a meter on it."""
    from flopmeter.integrations.vllm.scheduler import metered_scheduler

    return metered_scheduler(*args, **kwargs)
