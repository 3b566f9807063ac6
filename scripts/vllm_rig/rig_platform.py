"""vLLM plugins that make it use the rig's kernels."""


def without_amx() -> None:
    import torch

    torch.cpu._is_amx_tile_supported = lambda: False  # noqa: SLF001


def name() -> str:
    """From 0.35, vLLM wants triton-cpu on x86. On any other processor it has a runner that needs no Triton."""
    return "rig_platform.Platform"


def __getattr__(attribute: str) -> type:
    """vLLM cannot be imported while it is still looking for its platform."""
    if attribute != "Platform":
        raise AttributeError(attribute)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class Platform(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls) -> CpuArchEnum:
            return CpuArchEnum.OTHER

    return Platform
