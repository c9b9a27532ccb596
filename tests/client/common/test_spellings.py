"""Values as the manuals of Mooncake, LMCache and SGLang spell them: read rightly, or refused."""

import json

import pytest

from kvpool_client._common.config.settings import MasterSettings, NodeSettings
from kvpool_client._common.config.sources import Config
from kvpool_client._common.config.tls import Tls
from kvpool_server.master.leader.etcd_access import endpoints_of


@pytest.fixture
def file_of(tmp_path):
    def write(**settings):
        (path := tmp_path / "settings.json").write_text(json.dumps(settings))
        return str(path)

    return write


@pytest.mark.parametrize(
    ("key", "typed", "name", "value"),
    [
        ("disk", "file:///mnt/nvme0/", "disk", "/mnt/nvme0/"),
        ("disk", "file:///mnt/a, file://localhost/mnt/b,", "disk", "/mnt/a,/mnt/b"),
        ("disk", ["file:/mnt/a", "file://cache/"], "disk", "/mnt/a,{folder}/cache/"),
        ("segment_dir", "file:///dev/shm/kv", "segment_dir", "/dev/shm/kv"),
        ("master", "mooncakestore://a:50051/,grpc://b:50051", "master", "a:50051,b:50051"),
        ("local_hostname", "10.0.0.7:12300", "advertise", "10.0.0.7"),
        ("local_hostname", "[fd00::7]:12300", "advertise", "fd00::7"),
        ("local_hostname", "fd00::7", "advertise", "fd00::7"),
        ("local_hostname", "localhost", "advertise", None),
        ("local_hostname", "${HOST_IP}", "advertise", None),
        ("device_name", "erdma_0, erdma_1", "device_name", "erdma_0,erdma_1"),
        ("save_decode_cache", "False", "save_decode_cache", False),
    ],
)
def test_a_value_is_read_as_it_was_meant(file_of, tmp_path, key, typed, name, value):
    expected = value.format(folder=tmp_path) if isinstance(value, str) else value
    assert Config({"config": file_of(**{key: typed})}).get(name).value == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"disk": "s3://bucket/kv"}, "is a URL"),
        ({"disk": "None"}, "Leave the setting out"),
        ({"disk": "file://$DISK_DIR/"}, "does not expand"),
        ({"disk": "/mnt/nvme{0,1}"}, "does not expand"),
        ({"disk": "/mnt/nvme*"}, "does not expand"),
        ({"disk": "/mnt/$USER/kv"}, "does not expand"),
        ({"disk": "/mnt/a /mnt/b"}, "commas between"),
        ({"disk": "/mnt/a;/mnt/b"}, "commas between"),
        ({"disk": "/mnt/a,/mnt/a/", "disk_size": "1GB"}, "twice"),
        ({"disk": "/mnt/a", "disk_size": 4096.0}, "Did you mean 4096.0GB?"),
        ({"segment_size": 5.0}, "Did you mean 5.0GB?"),
        ({"segment_dir": "/mnt/a,/mnt/b"}, "Give one folder"),
        ({"socket_dir": "unix:///run/kvpool"}, "is a URL"),
        ({"master": "lm://a:65432"}, "is not an address"),
        ({"device_name": '{"0": "mlx5_0", "1": "mlx5_1"}'}, "device_name_per_gpu"),
        ({"device_name": "/etc/nics.json"}, "device_name_per_gpu"),
        ({"device_name": "mlx5_0 mlx5_1"}, "commas between"),
        ({"device_name_per_gpu": '["mlx5_0", "mlx5_1"]'}, "commas between"),
        ({"advertise": "10.0.0.7,10.0.1.7"}, "a host alone"),
        ({"node_name": "gpu 7"}, "no spaces"),
    ],
)
def test_a_value_that_cannot_be_read_is_refused_with_the_cause(refusal, file_of, settings, words):
    assert words in refusal("config", "check", file_of(**settings))


def test_an_existing_folder_with_a_comma_in_its_name_is_one_disk(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    assert Config({"disk": str(folder)}).build(NodeSettings).disks() == [str(folder)]


def test_etcd_is_read_as_mooncake_writes_it():
    endpoints = endpoints_of(MasterSettings(etcd="etcd://a:2379;b:2379"), Tls())
    assert [str(endpoint.address) for endpoint in endpoints] == ["a:2379", "b:2379"]


def test_a_setting_that_kvpool_names_otherwise_gets_a_notice(file_of, monkeypatch):
    monkeypatch.setenv("MOONCAKE_DEVICE", "mlx5_0")
    path = file_of(max_local_disk_size=20)
    assert Config({"config": path}).notices() == [
        "kvpool ignores 'MOONCAKE_DEVICE'. Its own is KVPOOL_DEVICE_NAME.",
        f"kvpool ignores 'max_local_disk_size' in {path}. Did you mean 'disk_size'?",
    ]
