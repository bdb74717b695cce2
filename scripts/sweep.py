"""`jaxbellman sweep` for launchers that want a file: python scripts/sweep.py CONFIG."""

import sys

from jaxbellman.cli.app import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
