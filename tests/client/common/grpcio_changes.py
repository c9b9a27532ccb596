"""Changes grpcio's private layer as a later release might, while its public API keeps working.

Each function affects the whole process, and must run before kvpool_client is imported. grpcio's
own modules keep their references to the real layer.
"""

import sys
import types

import grpc
import grpc._channel
import grpc._cython
import grpc.aio
from grpc._cython import cygrpc


class _Proxy:
    """Forwards to an object, except for the given attributes."""

    def __init__(self, target, **replaced):
        self.__dict__.update(replaced, _target=target)

    def __getattr__(self, name):
        return getattr(self._target, name)


def _replace_cygrpc(without=None, **replaced):
    module = types.ModuleType(cygrpc.__name__)
    vars(module).update(vars(cygrpc), **replaced)
    vars(module).pop(without, None)
    grpc._cython.cygrpc = sys.modules[cygrpc.__name__] = module


def _replace_private_channel(make_replacement):
    open_real_channel = grpc.insecure_channel

    def open_channel(*arguments):
        channel = open_real_channel(*arguments)
        return _Proxy(channel, _channel=make_replacement(channel._channel))

    grpc.insecure_channel = open_channel


def _replace_calls(make_replacement):
    _replace_private_channel(
        lambda channel: _Proxy(
            channel,
            segregated_call=lambda *arguments: make_replacement(
                channel.segregated_call(*arguments)
            ),
        )
    )


def _replace_events(make_replacement):
    _replace_calls(
        lambda call: _Proxy(call, next_event=lambda: make_replacement(call.next_event()))
    )


def unchanged():
    pass


def module_is_gone():
    del grpc._cython.cygrpc
    sys.modules[cygrpc.__name__] = None


def operation_is_gone():
    _replace_cygrpc(without="ReceiveMessageOperation")


def channel_has_no_segregated_call():
    _replace_private_channel(lambda channel: object())


def segregated_call_needs_more_arguments():
    _replace_private_channel(
        lambda channel: _Proxy(channel, segregated_call=lambda *arguments, new_argument: None)
    )


def cancel_takes_fewer_arguments():
    _replace_calls(lambda call: _Proxy(call, cancel=lambda code: call.cancel(code, "")))


def events_are_tuples():
    _replace_events(lambda event: (event.tag, event.batch_operations))


def tags_are_wrapped():
    _replace_events(lambda event: _Proxy(event, tag=[event.tag]))


def status_codes_are_names():
    status = types.SimpleNamespace(code=lambda: "CANCELLED", details=lambda: "")
    _replace_events(lambda event: _Proxy(event, batch_operations=[status]))


def messages_are_lists_of_slices():
    """This shows only once a real reply arrives."""

    class ReceiveMessageOperation(cygrpc.ReceiveMessageOperation):
        def message(self):
            message = super().message()
            return None if message is None else [message]

    _replace_cygrpc(ReceiveMessageOperation=ReceiveMessageOperation)
