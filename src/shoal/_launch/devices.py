"""What torch says of this host's GPUs. It is asked in a process of its own, as the launcher never imports it."""

import subprocess
import sys
from pathlib import Path

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"))  # CUDA's and ROCm's
_PCI = Path("/sys/bus/pci/devices")
_COUNT = "print(torch.accelerator.device_count())"
_PCI_ADDRESSES = """
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(*(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus))
"""


def count() -> int:
    return int(_ask(_COUNT, "count the devices for -n"))


def numa_nodes() -> list[int]:
    """The node of each GPU. A host with no driver is spared the seconds that torch takes to import."""
    if not any(driver.exists() for driver in _DRIVERS):
        return []
    addresses = _ask(_PCI_ADDRESSES, "locate the GPUs for --numa-binding").split()
    # A host with a single node often says -1.
    return [max(0, int((_PCI / address / "numa_node").read_text())) for address in addresses]


def _ask(code: str, purpose: str) -> str:
    """The last line that the code prints."""
    probe = subprocess.run([sys.executable, "-c", f"import torch\n{code}"], capture_output=True, text=True)
    if probe.returncode:
        raise ValueError(f"torch could not {purpose}:\n{probe.stderr.strip()}")
    return probe.stdout.splitlines()[-1]
