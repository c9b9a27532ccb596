"""Starts Mooncake's Transfer Engine on exactly the requested protocol, or explains why not."""

from kvpool_client._common.transfer_engine.availability import check_available
from kvpool_client._common.transfer_engine.engine import TransferEngine
from kvpool_client._common.transfer_engine.npu import current_npu

__all__ = ["TransferEngine", "check_available", "current_npu"]
