"""Overloads the masters that it is given with lookups, until it is killed."""

import asyncio
import contextlib
import os
import sys

import grpc

from kvpool_client._common.protocol.constants import KEY_BYTES, SERVICE
from kvpool_client._proto import kvpool_pb2 as pb

CALLERS = 48
_LOCATE = pb.Request(namespace_id=bytes(16), keys=os.urandom(KEY_BYTES), locate=pb.Empty())
# Many small requests cost the master much time, and take little of its memory.
_BATCH = pb.RequestBatch(requests=[_LOCATE] * 512).SerializeToString()


async def call_for_ever(channel):
    while True:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            stream = channel.stream_stream(f"/{SERVICE}/Exchange")()
            while True:
                await stream.write(_BATCH)
                await stream.read()
        await asyncio.sleep(0.5)  # That master is down, or on standby.


async def flood(masters):
    channels = map(grpc.aio.insecure_channel, masters.split(","))
    await asyncio.gather(*(call_for_ever(channel) for channel in channels for _ in range(CALLERS)))


if __name__ == "__main__":
    asyncio.run(flood(sys.argv[1]))
