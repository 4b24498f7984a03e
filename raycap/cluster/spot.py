"""Pass EC2's two-minute notice to Ray, which does not look for it. Trainers then save a checkpoint."""

import time
from contextlib import suppress

import ray
import requests

from raycap.cluster.ray_private import drain_node
from raycap.errors import InputError

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_LEFT = 110


def watch(metadata: str, address: str, node_ip: str | None = None) -> None:
    ray.init(address, log_to_driver=False)
    node_ip = node_ip or ray.util.get_node_ip_address()
    nodes = [one["NodeID"] for one in ray.nodes() if one["Alive"] and one["NodeManagerAddress"] == node_ip]
    ray.shutdown()  # a driver would keep the node from ever being idle
    if not nodes:
        raise InputError(f"The cluster has no node at {node_ip}; give --node its address.")
    while not has_notice(metadata):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    drain_node(address, nodes[0], _SECONDS_LEFT)


def has_notice(metadata: str) -> bool:
    with suppress(requests.RequestException), requests.Session() as session:
        session.trust_env = False  # no proxy can reach it
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        answer = session.put(f"{metadata}/latest/api/token", headers=lifetime, timeout=2)
        token = {"X-aws-ec2-metadata-token": answer.text}
        return session.get(f"{metadata}/latest/meta-data/spot/instance-action", headers=token, timeout=2).ok
    return False
