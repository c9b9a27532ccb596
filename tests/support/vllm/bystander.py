"""A second connector for MultiConnector, which wants a layout of its own and does nothing."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class Bystander(base.KVConnectorBase_V1, base.SupportsHMA):
    invalid_blocks = frozenset()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config):
        return "LBNHC"

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, {"bystander": True}

    def get_block_ids_with_load_errors(self):
        taken, self.invalid_blocks = set(self.invalid_blocks), frozenset()
        return taken

    def _nothing(self, *arguments, **keywords):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _nothing
    save_kv_layer = wait_for_save = _nothing
