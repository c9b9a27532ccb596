"""How logs, messages and admins' commands name a node."""

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import NotFound


def label_of(description: pb.Node) -> str:
    node = f"node {description.name!r}"
    if not description.is_disk:
        return node
    return (
        f"the disk {description.disk_folder!r} of {node}"
        if description.disk_folder
        else f"the disk of {node}"
    )


def stable_identity(description: pb.Node) -> tuple[str, bool, str]:
    """What a segment has in common with the one that replaces it when its node restarts."""
    return description.name, description.is_disk, description.disk_folder


def is_named(description: pb.Node, name: str) -> bool:
    """Whether `name` is the node's whole name, or the host before the name's last colon."""
    return name in (description.name, description.name.rpartition(":")[0].strip("[]"))


def not_found(name: str) -> NotFound:
    return NotFound(f"no node is named {name[:100]!r}; 'kvpool status' lists them")
