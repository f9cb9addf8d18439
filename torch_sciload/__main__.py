"""``python -m torch_sciload`` is the ``sciload`` command."""

import sys

from .explore.cli import main

if __name__ == "__main__":
    sys.exit(main())
