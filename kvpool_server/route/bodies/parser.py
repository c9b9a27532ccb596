"""Outlines large bodies in child processes.

Python's JSON parser holds the GIL until it has finished, so even on a thread it would stop every
stream that the router relays.
"""

import asyncio
import contextlib
import logging
import pickle
import struct
import sys

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.outline import BodyOutline, count_values, outline_of
from kvpool_server.route.errors import RequestFailed

logger = logging.getLogger(__name__)

# A body within both limits takes a few milliseconds at most, so the router parses it itself.
_MAX_INLINE_BYTES = 128 << 10
_MAX_INLINE_VALUES = 4096
_LARGE_VALUES = 250_000  # A body with more is slow to parse, whatever its size.
_TIMEOUT_S = 60.0
_FRAME_BYTES = 256 << 10
_LENGTH = struct.Struct("<I")
# The child takes the router's import path, so that it runs the same code from any folder.
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class BodyParser:
    """Outlines bodies. Those over `large_bytes` have their own process, and delay no others."""

    def __init__(self, large_bytes: int) -> None:
        self._large_bytes = large_bytes
        self._children = {is_large: _ParserProcess() for is_large in (False, True)}

    async def outline(self, data: bytearray, api: GenerationApi) -> BodyOutline:
        """Raises RequestFailed if the body is not a JSON object."""
        is_large = len(data) > self._large_bytes or (values := count_values(data)) > _LARGE_VALUES
        if not is_large and len(data) <= _MAX_INLINE_BYTES and values <= _MAX_INLINE_VALUES:
            result = outline_of(data, api)
        else:
            result = await self._children[is_large].outline(data, api)
        if isinstance(result, str):
            raise RequestFailed(400, f"the request's body must be a JSON object: {result}")
        return result

    async def close(self) -> None:
        for child in self._children.values():
            await child.stop()


class _ParserProcess:
    """One child process, which starts when it is needed and outlines one body at a time.

    It is sent frames: the API's path, the pieces of the body, and an empty one. It answers with
    one frame. It ends when its input does, so it cannot outlive the router.
    """

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()
        self._task: asyncio.Task[BodyOutline | str] | None = None

    async def outline(self, data: bytearray, api: GenerationApi) -> BodyOutline | str:
        await self._lock.acquire()
        # If the client disconnects, the exchange still ends, so the next finds the pipes empty.
        self._task = asyncio.create_task(self._exchange_or_give_up(data, api))
        self._task.add_done_callback(lambda _: self._lock.release())
        return await asyncio.shield(self._task)

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _exchange_or_give_up(self, data: bytearray, api: GenerationApi) -> BodyOutline | str:
        try:
            return await asyncio.wait_for(self._exchange(data, api), _TIMEOUT_S)
        # uvloop raises RuntimeError for a write to a pipe that has closed.
        except (OSError, EOFError, RuntimeError, asyncio.TimeoutError) as error:
            logger.warning("a request is routed by load, since its parser failed: %r", error)
            await self.stop()
            return BodyOutline()

    async def _exchange(self, data: bytearray, api: GenerationApi) -> BodyOutline | str:
        if not self._process or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _CHILD_PROGRAM, *sys.path),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the router alone.
            )
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        requests.write(_frame(api.value.encode()))
        position = 0
        while piece := data[position : position + _FRAME_BYTES]:
            requests.write(_frame(piece))
            await requests.drain()
            position += len(piece)
        requests.write(_frame(b""))
        (size_bytes,) = _LENGTH.unpack(await replies.readexactly(_LENGTH.size))
        result: BodyOutline | str = pickle.loads(await replies.readexactly(size_bytes))
        return result


def serve() -> None:
    """The child's main loop."""
    with contextlib.suppress(BrokenPipeError):
        while path := _read_frame():
            reply = pickle.dumps(outline_of(_read_body(), GenerationApi(path.decode())))
            sys.stdout.buffer.write(_frame(reply))
            sys.stdout.buffer.flush()


def _frame(data: bytes | bytearray) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _read_frame() -> bytes:
    header = sys.stdin.buffer.read(_LENGTH.size)
    return sys.stdin.buffer.read(*_LENGTH.unpack(header)) if len(header) == _LENGTH.size else b""


def _read_body() -> bytearray:
    data = bytearray()
    while piece := _read_frame():
        data += piece
    return data
