"""An HTTP server that answers as vLLM's does, and fails when a test tells it to.

Its tokens are UTF-8 bytes, and each character that it generates depends on all before it.
"""

import codecs
import contextlib
import json
import random
import select
import socket
import threading
import uuid
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import scripted_agent_apis

_ALPHABET = "ab é龘🦜\n"


def next_token(tokens):
    """The next byte of the character that follows the whole characters in `tokens`."""
    whole = bytes(tokens).decode(errors="ignore").encode()
    return _ALPHABET[zlib.crc32(whole) % len(_ALPHABET)].encode()[len(tokens) - len(whole)]


def tokens_of(body):
    """The tokens of a request's prompt."""
    if ids := (body.get("kv_transfer_params") or {}).get("prompt_token_ids"):
        return ids
    prompt = body.get("prompt") or json.dumps(body["messages"])
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


class ScriptedEngine(ThreadingHTTPServer):
    """A stand-in for an engine. A test sets its attributes to choose how it behaves."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

        # What it has seen.
        self.requests = []  # The bodies of generation requests, each with its "headers" added.
        self.posts = []  # The path, the headers and the bytes of every POST.
        self.cancelled = 0  # How many hung requests the caller has disconnected from.
        self.hung = set()  # The connections of the requests that hang now.
        self.has_listed_models = False

        # How it fails. Each `_after` is a number of generated tokens, or None for never.
        self.status = 200  # Of generation requests.
        self.health = 200  # The status of /health.
        self.gives_back_after = None
        self.dies_after = None
        self.hangs_after = None
        self.aborts_after = None  # As vLLM does while it shuts down.
        self.dies_in_queue = False  # It sends a keep-alive comment, and disconnects.
        self.is_frozen = False  # It answers no GET, so no health check.
        self.is_asleep = False  # It holds generation requests until the caller disconnects.
        self.raw_reply = None  # Bytes that it sends for any POST, in place of an HTTP response.
        self.max_body_bytes = None  # It refuses a longer body, and does not parse it.
        self.stored = {}  # The Responses API's responses, by id.

        self.on_answer = lambda response_id, body: None  # Called before a response ends.
        self.rendered = None  # The reply to /render, which None refuses.
        self.adapters = []  # The names of its LoRA adapters.
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def close(self):
        self.shutdown()
        self.server_close()

    def disconnect_hung(self):
        for connection in list(self.hung):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        pass  # The router hangs up on purpose.


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request to a ScriptedEngine."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self.server.is_frozen:
            return self._hang()
        if self.path == "/is_sleeping":
            return self._reply({"is_sleeping": self.server.is_asleep})
        if self.path.startswith("/v1/responses/"):
            return self._stored_response()
        models = {"object": "list", "data": [{"id": "model", "object": "model"}]}
        models["data"] += [{"id": name, "parent": "model"} for name in self.server.adapters]
        self._reply(models, self.server.health if self.path == "/health" else 200)
        if self.path == "/v1/models":
            self.server.has_listed_models = True

    def do_POST(self):
        engine = self.server
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if engine.max_body_bytes is not None and len(data) > engine.max_body_bytes:
            return self._reply({"error": {"message": "too long"}}, 400)
        engine.posts.append((self.path, self.headers, data))
        if engine.raw_reply is not None:
            return self.wfile.write(engine.raw_reply)
        if self.path.endswith("/cancel"):
            return self._stored_response()
        body = json.loads(data)
        if self.path == "/tokenize":
            return self._reply({"tokens": tokens_of(body)})
        if self.path == "/detokenize":
            return self._reply({"prompt": bytes(body["tokens"]).decode(errors="replace")})
        if self.path.endswith("/render"):
            return self._reply(engine.rendered, 200 if engine.rendered else 403)
        engine.requests.append(body | {"headers": self.headers})
        if engine.status != 200:
            return self._reply({"error": {"message": "scripted"}}, engine.status)
        if engine.dies_in_queue:
            self._begin("text/event-stream")
            return self.wfile.write(b": keep-alive\n\n")
        if engine.is_asleep:
            return self._hang()
        if (path := self.path.partition("?")[0]) in scripted_agent_apis.ANSWERS:
            return self._answer_agent(body, scripted_agent_apis.ANSWERS[path])
        self._answer(body, is_chat="chat" in self.path)

    def _stored_response(self):
        found = self.server.stored.get(self.path.partition("?")[0].split("/")[3])
        self._reply(found or {"error": {"message": "not found"}}, 200 if found else 404)

    def _answer_agent(self, body, answer):
        engine = self.server
        if body.get("previous_response_id") not in (None, *engine.stored):
            return self._reply({"error": {"message": "not found"}}, 404)
        whole, events = answer(body, is_aborted=engine.aborts_after is not None)
        engine.stored[whole["id"]] = whole
        engine.on_answer(whole["id"], body)
        if not body.get("stream"):
            return self._reply(whole)
        self._begin("text/event-stream")
        for event in events[: engine.dies_after or engine.hangs_after]:  # These count events here.
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        if engine.hangs_after:
            self._hang()

    def _answer(self, body, is_chat):
        envelope = {"id": f"cmpl-{uuid.uuid4().hex}", "created": random.getrandbits(30)}
        shows_ids = body.get("return_token_ids")
        prompt = tokens_of(body)
        ids, text = [], ""
        shown = {"prompt_token_ids": prompt if shows_ids else None}
        for new_ids, new_text, (reason, stop_reason) in self._generate(body, prompt):
            choice = {"index": 0, "finish_reason": reason, "stop_reason": stop_reason}
            if body.get("stream") and not ids:
                self._begin("text/event-stream")
                if is_chat:
                    role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
                    self._send(envelope | shown | {"choices": [{"index": 0, **role}]})
                else:
                    choice |= shown
            if body.get("stream") and (ids or new_ids):
                choice |= {"delta": {"content": new_text}} if is_chat else {"text": new_text}
                self._send(envelope | {"choices": [choice | {"token_ids": shows_ids and new_ids}]})
            ids, text = ids + new_ids, text + new_text
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        envelope["usage"] = usage | {"total_tokens": len(prompt + ids)}
        self.server.on_answer(envelope["id"], body)
        if body.get("stream"):
            self._send(envelope | {"choices": []})
            return self.wfile.write(b"data: [DONE]\n\n")
        choice |= {"token_ids": shows_ids and ids}
        message = {"message": {"role": "assistant", "content": text}}
        choice |= message if is_chat else {"text": text, **shown}
        self._reply(envelope | (shown if is_chat else {}) | {"choices": [choice]})

    def _generate(self, body, prompt):
        """Yield new token ids, their text, and (finish_reason, stop_reason).

        It yields a few tokens at a time, as vLLM does with speculation or a busy front end.
        """
        engine = self.server
        rng = random.Random(len(prompt))
        ids = []
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or 16
        is_opted_in = (body.get("kv_transfer_params") or {}).get("kvpool_recompute")
        decoder = codecs.getincrementaldecoder("utf-8")()  # It raises on a broken character.
        while True:
            if engine.hangs_after is not None and len(ids) >= engine.hangs_after:
                self._hang()
                engine.cancelled += 1
                raise ConnectionError
            if engine.dies_after is not None and len(ids) >= engine.dies_after:
                raise ConnectionError
            if engine.aborts_after is not None and len(ids) >= engine.aborts_after:
                yield [], "", ("abort", None)
                return
            start = len(ids)
            for _ in range(min(rng.randint(1, 3), max_tokens - start)):
                ids.append(next_token(prompt + ids))
            ending = ("length" if len(ids) == max_tokens else None, None)
            if is_opted_in and max_tokens > len(ids) >= (engine.gives_back_after or max_tokens):
                ending = ("stop", "recomputed")
            yield ids[start:], decoder.decode(bytes(ids[start:])), ending
            if ending[0]:
                return

    def _hang(self):
        """Block until the caller disconnects."""
        self.server.hung.add(self.connection)
        select.select([self.connection], [], [], 60)
        self.server.hung.remove(self.connection)

    def _begin(self, content_type, status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _send(self, document):
        self.wfile.write(f"data: {json.dumps(document)}\n\n".encode())

    def _reply(self, document, status=200):
        self._begin("application/json", status)
        self.wfile.write(json.dumps(document).encode())
