"""An encoder-cache connector that claims every item, and moves none."""

from vllm.distributed.ec_transfer.ec_connector import base


class EncoderBystander(base.ECConnectorBase):
    def has_cache_item(self, identifier):
        return True

    def build_connector_meta(self, scheduler_output):
        return base.ECConnectorMetadata()

    def request_finished(self, request):
        return False, {"finished": request.request_id}

    def _nothing(self, *arguments, **keywords):
        pass

    start_load_caches = save_caches = update_state_after_alloc = _nothing
