"""Runs the command as ``python -m rllib_mabuffers.cli``."""

import sys

from .commands import main

sys.exit(main())
