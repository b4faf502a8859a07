"""Runs the command as ``python -m rllib_mabuffers``."""

import sys

from .cli import main

sys.exit(main())
