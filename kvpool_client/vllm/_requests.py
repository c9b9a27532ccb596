"""Reads what both connectors need of one of vLLM's requests: its id and its policy."""

import re
from typing import NamedTuple

from vllm import envs

from kvpool_client._common.protocol.constants import MAX_REQUEST_ID_BYTES, POLICY_KEY
from kvpool_client._common.protocol.policy import make_policy, salt_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import Request

# vLLM adds these to the id that the API client sees: a random suffix, a sample's index before
# the id, and after it a completion's prompt index or the number of a response's generation.
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_API_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*)-\d+|(resp_.*)_\d+|(.*))", re.DOTALL)
_POLICY_KEYS = ("save", "ttl_s", "retain_s", "tags")


class RequestPolicy(NamedTuple):
    """What a request asks for its blocks."""

    message: pb.Policy | None = None  # None if it asks for nothing.
    may_save: bool = True
    error: str = ""  # Why it is kept out of the pool, if its policy is bad.


def ids_of(request: Request) -> tuple[str, str]:
    """The id that the API client saw, and that of this one of its sequences."""
    within_limit = request.request_id.encode(errors="replace")[-MAX_REQUEST_ID_BYTES:]
    sequence_id = api_id = within_limit.decode(errors="ignore")
    if not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        api_id = _RANDOM_SUFFIX.sub("", api_id)
    match = _API_ID.fullmatch(api_id)
    assert match
    return match[1] or match[2] or match[3], sequence_id


def policy_of(request: Request) -> RequestPolicy:
    """It never raises, since a client's mistake must not end the engine."""
    given = (request.kv_transfer_params or {}).get(POLICY_KEY)
    if given is None and not request.cache_salt:
        return RequestPolicy()
    try:
        message, may_save = _read({} if given is None else given)
    except (TypeError, ValueError) as error:
        return RequestPolicy(may_save=False, error=f"nothing was saved, since {error}")
    if request.cache_salt:
        message.salt_digest = salt_digest(str(request.cache_salt))
    return RequestPolicy(message, may_save)


def _read(given: object) -> tuple[pb.Policy, bool]:
    if not isinstance(given, dict):
        raise TypeError(f"{POLICY_KEY} must be an object")
    for key in given:
        if key not in _POLICY_KEYS:
            known = ", ".join(_POLICY_KEYS)
            raise ValueError(f"{POLICY_KEY} has no key {str(key)[:40]!a}. Its keys are {known}")
    values = {key: value for key, value in given.items() if value is not None}
    may_save = values.pop("save", True)
    if not isinstance(may_save, bool):
        raise TypeError("save must be true or false")
    return make_policy(**values), may_save
