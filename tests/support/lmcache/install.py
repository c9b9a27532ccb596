"""Downloads LMCache once, into folders that only the processes which need it import from."""

from support.wheels import binaries_of

# LMCache, and what its server and its connector import beyond vLLM's own requirements.
_WHEELS = (
    "lmcache==0.5.7.post1",
    "aiofile==3.14.0",
    "aiofiles==25.1.0",
    "awscrt==0.38.3",
    "caio==1.0.1",
    "cryptography==51.0.1",
    "httptools==0.9.0",
    "nvtx==0.2.17",
    "opentelemetry-exporter-prometheus==0.67b1",
    "redis==8.2.1",
    "sortedcontainers==2.4.0",
)
FOLDERS_VARIABLE = "TEST_LMCACHE_FOLDERS"


def lmcache_environment():
    """The variables that name LMCache's folders, and turn its telemetry off."""
    return {
        FOLDERS_VARIABLE: ":".join(str(binaries_of(wheel)) for wheel in _WHEELS),
        "LMCACHE_TRACK_USAGE": "false",
        "LMCACHE_DISABLE_BANNER": "1",
        "DO_NOT_TRACK": "1",
    }
