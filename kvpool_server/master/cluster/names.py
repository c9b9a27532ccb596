"""How logs, messages and admins' commands name a node."""

from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import NotFound

Identity = tuple[str, bool, str]  # A node's name, whether it is a disk, and that disk's folder.


def label_of(description: pb.Node) -> str:
    node = f"node {description.name!r}"
    if not description.is_disk:
        return node
    return (
        f"the disk {description.disk_folder!r} of {node}"
        if description.disk_folder
        else f"the disk of {node}"
    )


def stable_identity(description: pb.Node) -> Identity:
    """What a segment has in common with the one that replaces it when its node restarts."""
    return description.name, description.is_disk, description.disk_folder


def is_named(description: pb.Node, name: str) -> bool:
    """Whether `name` is the node's name or its address, or the host in either."""
    address = Address(description.host, description.port)
    named_host = description.name.rpartition(":")[0].strip("[]")
    return bool(name) and name in (description.name, named_host, str(address), address.host)


def not_found(name: str) -> NotFound:
    return NotFound(f"no node is named {name[:100]!r}; 'kvpool status' lists them")
