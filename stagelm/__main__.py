"""`python -m stagelm`, for which Python puts the working directory first on its path. That may be someone's run."""

import os
import sys

if not sys.flags.safe_path and sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):  # noqa: PTH109, PTH120
    del sys.path[0]

from stagelm.cli import main

main()
