"""Runs the `kvpool` command as `python -m kvpool_server`."""

import sys

from kvpool_server.cli import main

sys.exit(main())
