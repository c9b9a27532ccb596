"""A ScriptedEngine's answers in the Responses and Messages APIs, whole and as events."""

import uuid

TEXT = ["Hello", " there"]


def response(body, is_aborted):
    pieces = [] if is_aborted else TEXT
    started = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "output": []}
    content = [{"type": "output_text", "text": "".join(pieces), "annotations": []}]
    output = [{"type": "message", "role": "assistant", "content": content}]
    whole = started | {"status": "cancelled" if is_aborted else "completed", "output": output}
    return whole, [
        {"type": "response.created", "response": started},
        *({"type": "response.output_text.delta", "delta": piece} for piece in pieces),
        {"type": "response.completed", "response": whole},
    ]


def message(body, is_aborted):
    usage = {"input_tokens": 1, "output_tokens": 0 if is_aborted else len(TEXT)}
    started = {"id": f"chatcmpl-{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    started |= {"content": [], "usage": usage}
    ending = {"stop_reason": "end_turn"}
    deltas = [{"type": "text_delta", "text": piece} for piece in TEXT]
    content = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
    ]
    whole = started | ending | {"content": [{"type": "text", "text": "".join(TEXT)}]}
    return started if is_aborted else whole, [
        {"type": "message_start", "message": started},
        *([] if is_aborted else content),
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]


ANSWERS = {"/v1/responses": response, "/v1/messages": message}
