#!/usr/bin/env python
"""The same as `fgreg train`."""

import sys

from fgreg_launcher import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
