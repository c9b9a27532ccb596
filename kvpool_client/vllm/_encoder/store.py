"""Puts and gets encoder outputs. Each is one block: a tensor's bytes, then its dtype and shape."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np
import torch

from kvpool_client._agent.calls import put_blocks, read_blocks
from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._native import Layout
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager

_LABEL_BYTES = 64
_LEASE_S = 60


class Store:
    """Thread-safe. Its calls wait, and raise PoolUnavailable if the master or a node fails."""

    def __init__(self, settings: Settings, model: str) -> None:
        settings = dataclasses.replace(settings, global_segment_size=0)  # The KV connector lends.
        self._master = MasterClient(settings)
        self._transfers = TransferManager(settings)
        self._upkeep = Upkeep(settings, self._master, self._transfers)
        self._model, self._described = model, b""

    def put(self, fields: Mapping[str, str], mm_hash: str, output: torch.Tensor) -> None:
        label = json.dumps([str(output.dtype).removeprefix("torch."), *output.shape])
        value = [output, label.encode().ljust(_LABEL_BYTES)]
        request, batch = self._request(fields, mm_hash), Batch([value], 1, writable=False)
        request.reserve.sizes = batch.values.stored_sizes()
        request.reserve.lease_ms = 1000 * _LEASE_S
        put_blocks(self._master, self._transfers, request, batch)

    def get(self, fields: Mapping[str, str], mm_hash: str) -> torch.Tensor | None:
        request = self._request(fields, mm_hash)
        request.locate.SetInParent()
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

    def _request(self, fields: Mapping[str, str], mm_hash: str) -> pb.Request:
        namespace, keys = encoder_keys(fields, [mm_hash])
        if namespace.id != self._described:
            namespace.model, self._described = self._model, namespace.id
            self._master.describe([namespace])
        return pb.Request(namespace_id=namespace.id, keys=keys)
