"""Runs pytest, with this command's arguments, in the environment that has SGLang."""

import os
import sys

from support.sglang import environment

python = environment.python()
os.execve(python, [python, "-m", "pytest", *sys.argv[1:]], environment.variables())
