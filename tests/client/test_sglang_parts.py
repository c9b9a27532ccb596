"""The parts of the SGLang backend that run without SGLang: its hit rule, settings and versions."""

import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kvpool_client.sglang
from kvpool_client import ConfigError
from kvpool_client.sglang._hit_rule import longest, usable_lengths
from kvpool_client.sglang._options import StorageOptions
from kvpool_client.sglang._version import check_version

# With every kind of key that SGLang's Mooncake backend reads from its file.
MOONCAKE_JSON = {
    "local_hostname": "localhost",
    "metadata_server": "P2PHANDSHAKE",
    "master_server_address": "127.0.0.1:50051",
    "master_metrics_port": 9003,
    "check_server": False,
    "standalone_storage": False,
    "protocol": "rdma",
    "device_name": '{"0": "mlx5_0", "1": "mlx5_2,mlx5_3"}',
    "global_segment_size": "4gb",
    "tenant_id": "team-a",
}


@pytest.mark.parametrize("seed", range(50))
def test_a_length_is_usable_if_the_pool_has_each_page_that_it_needs(seed):
    rng = random.Random(seed)
    is_present = [rng.random() < 0.8 for _ in range(rng.randrange(30))]
    window = rng.choice([None, 1, 2, 5])
    expected = [
        all(is_present[max(0, length - window) if window else 0 : length])
        for length in range(len(is_present) + 1)
    ]
    usable = usable_lengths(np.array(is_present, np.bool_), window)
    assert usable.tolist() == expected
    assert longest(usable) == max(length for length, is_ok in enumerate(expected) if is_ok)


@pytest.mark.parametrize("source", ["variable", "config", "inline"])
def test_hicaches_mooncake_json_works(source, tmp_path, monkeypatch, caplog):
    path = tmp_path / "mooncake.json"
    path.write_text(json.dumps(MOONCAKE_JSON))
    extra_config = {"variable": {}, "config": {"config": str(path)}, "inline": MOONCAKE_JSON}[
        source
    ]
    if source == "variable":
        monkeypatch.setenv("SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", str(path))
    extra_config = {"backend_name": "kvpool", "extra_backend_tag": 7, **extra_config}
    first, second = (StorageOptions.read(extra_config, rank, rank == 0) for rank in range(2))

    assert (first.settings.master, first.settings.protocol) == ("127.0.0.1:50051", "rdma")
    assert (first.settings.device_name, second.settings.device_name) == ("mlx5_0", "mlx5_2,mlx5_3")
    assert (first.settings.global_segment_size, second.settings.global_segment_size) == ("4gb", 0)
    assert (first.connector.tenant_id, first.connector.cache_prefix) == ("team-a", "7")
    assert "Did you mean" not in caplog.text and "backend_name" not in caplog.text


def test_mooncakes_tenant_variable_counts_only_if_nothing_else_names_a_tenant(monkeypatch):
    def tenant(**extra_config):
        return StorageOptions.read(extra_config, 0, True).connector.tenant_id

    monkeypatch.setenv("MOONCAKE_TENANT_ID", "mooncakes")
    assert (tenant(), tenant(tenant_id="given")) == ("mooncakes", "given")
    monkeypatch.setenv("KVPOOL_TENANT_ID", "kvpools")
    assert tenant() == "kvpools"


def test_a_bad_map_of_nics_is_refused():
    with pytest.raises(ConfigError, match=r"is not JSON\. Give each TP rank's NICs"):
        StorageOptions.read({"device_name": "{0: mlx5_0}"}, 0, True)


@pytest.mark.parametrize("version", ["0.5.9", "1.0.0", "1.1.0", "1.01.1", "11.0.1", "dev"])
def test_another_version_of_sglang_is_refused_before_any_of_it_is_used(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__=version))
    with pytest.raises(ConfigError, match=f"this is {version}, .* Install sglang~=1.0.1"):
        _ = kvpool_client.sglang.KVPoolStorage
    check_version("1.0.12.post1")
