"""Fuzzes one target, which is a module of this package. Run it in the tests' folder:

python -m system.fuzz TARGET [libFuzzer's flags]
"""

import gc
import importlib
import logging
import sys
import types

import atheris

logging.disable()
target = importlib.import_module(f"system.fuzz.{sys.argv.pop(1)}")
# Each function is instrumented by itself, since atheris's import hook misses an editable install.
for function in [x for x in gc.get_objects() if type(x) is types.FunctionType]:
    is_ours = str(function.__module__).startswith(("kvpool_server", "system.fuzz"))
    if is_ours and "<locals>" not in function.__qualname__:
        atheris.instrument_func(function)
atheris.Setup([sys.argv[0], "-len_control=0", *sys.argv[1:]], target.check)
atheris.Fuzz()
