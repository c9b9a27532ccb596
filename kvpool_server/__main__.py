import sys

from kvpool_server.cli import main

sys.exit(main())
