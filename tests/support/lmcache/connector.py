"""LMCache's own connector, for an engine that has the variables of `lmcache_environment`."""

import os
import sys

from support.lmcache.install import FOLDERS_VARIABLE

sys.path += os.environ[FOLDERS_VARIABLE].split(":")

from llvmlite.binding import ffi
from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

__all__ = ["LMCacheMPConnector"]

# LMCache imports llvmlite. As vLLM starts on a CPU, it asks every object for its __dict__, and this
# class would look for a function of that name in its library, and fail.
_find_function = ffi._lib_wrapper.__getattr__
ffi._lib_wrapper.__getattr__ = lambda self, name: (
    {} if name == "__dict__" else _find_function(self, name)
)
