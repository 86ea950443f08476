"""How to notice and install each known backend. This is the core's only list of vendors' names."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KnownBackend:
    """The signs by which a machine shows that it has a backend's hardware."""

    shipped: bool = False
    """Whether this source tree has it, as an extra of the core."""

    device_nodes: tuple[str, ...] = ()

    pci_devices: tuple[tuple[int, int], ...] = ()
    """(vendor id, base class) pairs."""

    machine: tuple[str, str] | None = None
    """The system and processor with which the device is always built in."""

    visible_devices: tuple[str, ...] = ()
    """The variables that hide devices, which matter most when the backend finds none."""

    variable_prefixes: tuple[str, ...] = ()


_DISPLAY, _ACCELERATOR = 0x03, 0x12

KNOWN_BACKENDS = {
    "cpu": KnownBackend(shipped=True),
    "cuda": KnownBackend(
        shipped=True,
        device_nodes=("/dev/nvidiactl", "/dev/kfd"),
        pci_devices=((0x10DE, _DISPLAY), (0x1002, _ACCELERATOR)),
        visible_devices=("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
        variable_prefixes=("CUDA_", "NCCL_", "HIP_"),
    ),
    "xpu": KnownBackend(
        shipped=True,
        pci_devices=((0x8086, _DISPLAY),),
        visible_devices=("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"),
        variable_prefixes=("ZE_", "CCL_"),
    ),
    "hpu": KnownBackend(
        shipped=True,
        pci_devices=((0x1DA3, _ACCELERATOR),),
        visible_devices=("HABANA_VISIBLE_MODULES", "HABANA_VISIBLE_DEVICES"),
        variable_prefixes=("PT_HPU_", "HCCL_"),
    ),
    "npu": KnownBackend(
        shipped=True,
        device_nodes=("/dev/davinci_manager",),
        pci_devices=((0x19E5, _ACCELERATOR),),
        visible_devices=("ASCEND_RT_VISIBLE_DEVICES",),
        variable_prefixes=("ASCEND_", "HCCL_"),
    ),
    "mps": KnownBackend(shipped=True, machine=("Darwin", "arm64")),
    "mlu": KnownBackend(
        device_nodes=("/dev/cambricon_ctl",),
        visible_devices=("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES"),
    ),
    "sdaa": KnownBackend(visible_devices=("SDAA_VISIBLE_DEVICES",)),
}


def is_shipped(name: str) -> bool:
    return name in KNOWN_BACKENDS and KNOWN_BACKENDS[name].shipped


def install_hint(name: str) -> str:
    if is_shipped(name):
        return f'Install it from the anyzero checkout: pip install "./core[{name}]".'
    if name in KNOWN_BACKENDS:
        return (
            f"This anyzero checkout has no {name} backend; "
            f"install a plugin that provides one: pip install PATH/TO/anyzero-{name}."
        )
    extras = ",".join(filter(is_shipped, KNOWN_BACKENDS))
    return (
        "Check the spelling, or install the plugin that provides it. "
        f'Our own install from the checkout: pip install "./core[{extras}]".'
    )
