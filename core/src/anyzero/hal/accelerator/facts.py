"""What `anyzero report` says about a backend. Training never asks."""

from anyzero.hal.accelerator.devices import Devices


class Facts(Devices):
    def device_model(self, device_index: int) -> str:
        """The product's name."""
        ask_vendor = getattr(self.module, "get_device_name", None)
        return str(ask_vendor(device_index)) if ask_vendor else self.device_type

    def facts(self) -> dict[str, str]:
        """What a bug report needs, such as the versions of the driver and the toolchain.

        A fact that cannot be learnt keeps its key, and its value says why.
        """
        return {}
