"""Puts and gets encoder outputs. Each is one block: a tensor's bytes, then its dtype and shape."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np
import torch

from kvpool_client._agent.calls import read_blocks, run_put
from kvpool_client._agent.put import Put
from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._native import Layout
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager

_LABEL_BYTES = 64
_RESERVATION_TIMEOUT_S = 60


class EncoderStore:
    """A thread-safe client of the pool for encoder outputs.

    Its calls wait, and raise PoolUnavailable if the master or a node fails.
    """

    def __init__(self, settings: Settings, model: str) -> None:
        # Only the KV connector starts an embedded node.
        settings = dataclasses.replace(settings, global_segment_size=0)
        self._master = MasterClient(settings)
        self._transfers = TransferManager(settings)
        self._upkeep = Upkeep(settings, self._master, self._transfers)
        self._model = model
        self._described_id = b""

    def put(
        self,
        fields: Mapping[str, str],
        mm_hash: str,
        output: torch.Tensor,
        policy: pb.Policy | None = None,
    ) -> None:
        label = json.dumps([str(output.dtype).removeprefix("torch."), *output.shape])
        value = [output, label.encode().ljust(_LABEL_BYTES)]
        namespace_id, keys = self._name(fields, mm_hash)
        batch = Batch([value], 1, writable=False)
        put = Put(namespace_id, keys, batch, _RESERVATION_TIMEOUT_S, parent=None, policy=policy)
        run_put(self._master, self._transfers, put)

    def get(self, fields: Mapping[str, str], mm_hash: str) -> torch.Tensor | None:
        namespace_id, keys = self._name(fields, mm_hash)
        request = pb.Request(namespace_id=namespace_id, keys=keys, locate=pb.Empty())
        (reply,) = self._master.exchange([request])
        if not (stored_bytes := int(np.frombuffer(reply.tickets, TICKET)["size"][0])):
            return None
        data = torch.empty(Layout.even_payload_bytes(stored_bytes), dtype=torch.uint8)
        batch = Batch([data], 1, writable=True)
        (result,) = read_blocks(self._master, self._transfers, request, reply, batch)
        if result == Result.CORRUPT:
            return None
        if result != Result.MOVED:
            raise PoolUnavailable("the node that holds an encoder output does not answer")
        dtype, *shape = json.loads(data[-_LABEL_BYTES:].numpy().tobytes())
        return data[:-_LABEL_BYTES].view(getattr(torch, dtype)).view(shape)

    def close(self) -> None:
        self._upkeep.close()

    def _name(self, fields: Mapping[str, str], mm_hash: str) -> tuple[NamespaceId, PackedKeys]:
        """An item's namespace and key. It also describes a new namespace to the master."""
        namespace, keys = encoder_keys(fields, [mm_hash])
        if namespace.id != self._described_id:
            namespace.model = self._model
            self._described_id = namespace.id
            self._master.describe([namespace])
        return NamespaceId(namespace.id), PackedKeys(keys)
