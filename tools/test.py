#!/usr/bin/env python
"""The same as `fgreg test`."""

import sys

from fgreg_launcher import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
