"""A real `lmcache server` on loopback, and the options of an engine that uses it."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

from support.direct_http import open_url
from support.lmcache.install import FOLDERS_VARIABLE, lmcache_environment
from support.pool import free_port, wait_until


def kvpool_adapter(**parameters):
    """The flag that makes kvpool the server's second tier."""
    adapter = {
        "type": "native_plugin",
        "module_path": "kvpool_client.lmcache",
        "class_name": "KVPoolAdapter",
        "adapter_params": parameters,
    }
    return "--l2-adapter", json.dumps(adapter)


class LMCacheServer:
    """It serves engines in `engine_driven` mode, through shared memory."""

    def __init__(self, *flags, size_gb=0.25, **popen_options):
        self._port, http_port = free_port(), free_port()
        self._url = f"http://127.0.0.1:{http_port}"
        self._shm_name = f"kvpool-test-{uuid.uuid4().hex}"
        self._env = lmcache_environment()
        command = [sys.executable, "-c", "from lmcache.cli.main import main; main()", "server"]
        command += f"--host 127.0.0.1 --port {self._port}".split()
        command += f"--http-host 127.0.0.1 --http-port {http_port} --disable-metrics".split()
        command += f"--l1-size-gb {size_gb} --no-l1-use-lazy --eviction-policy LRU".split()
        command += f"--supported-transfer-mode engine_driven --shm-name {self._shm_name}".split()
        env = os.environ | self._env | {"PYTHONPATH": self._env[FOLDERS_VARIABLE]}
        self.process = subprocess.Popen([*command, *map(str, flags)], env=env, **popen_options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        for path in Path("/dev/shm").glob(f"*{self._shm_name}*"):
            path.unlink()

    def wait_until_up(self):
        wait_until(self._is_up, 200)

    def engine_options(self, **settings):
        """Arguments for an Engine. `settings` are the connector's, without "lmcache.mp."."""
        settings |= {"host": "tcp://127.0.0.1", "port": self._port}
        settings |= {"mp_transfer_mode": "engine_driven"}
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "support.lmcache.connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in settings.items()},
        }
        return {"kv_transfer_config": config, "env": self._env}

    def storage_status(self):
        return self._call("status")["storage_manager"]

    def clear_memory(self):
        """Empties the server's own memory, once its stores to a second tier have ended."""

        def is_empty():
            stores = self.storage_status()["store_controller"]
            if stores["pending_keys_count"] or stores["in_flight_task_count"]:
                return False
            self._call("cache/clear", b"")
            return self.storage_status()["l1_manager"]["total_object_count"] == 0

        wait_until(is_empty, 60)

    def _call(self, route, body=None):
        with open_url(f"{self._url}/{route}", body, timeout=30) as response:
            return json.load(response)

    def _is_up(self):
        assert self.process.poll() is None, "lmcache server ended"
        with contextlib.suppress(OSError):
            return self._call("healthcheck")
