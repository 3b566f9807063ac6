"""The device whose kernels an op runs on, or is assumed to."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The device, and perhaps the attention kernel, that decides what an op executes.

    `capability` is NVIDIA's, such as "sm90", or "cpu", or "other". It is empty when no device is assumed.

    `attention` names a kernel that was chosen for it.
    """

    name: str = ""
    capability: str = ""
    attention: str = ""
    is_assumed: bool = False

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether it has tf32, bf16 and FlashAttention, as NVIDIA's devices do from Ampere on."""
        return sm_number(self.capability) >= 80


def sm_number(capability: str) -> int:
    """The 90 of NVIDIA's "sm90", and 0 for any other kind of device."""
    return int(capability[2:]) if capability.startswith("sm") else 0


ANY_DEVICE = Target(is_assumed=True)
