"""Which of a machine's network interfaces its workers talk through."""

import os

import psutil  # type: ignore[import-untyped]
import ray


def use_rays_interface() -> None:
    """Have Gloo use the interface with this node's address in Ray, unless the user has named one.

    Gloo would take the address of the host's name, which Debian and many containers map to loopback.
    Workers on other machines could then not connect.
    """
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
