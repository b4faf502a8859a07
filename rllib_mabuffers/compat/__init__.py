"""What both RLlib fronts share: its option names, and workarounds for its quirks. Private."""

import ray

from .versions import warn_if_untested

# Everything that uses RLlib imports this package, so a process is warned once.
warn_if_untested(ray.__version__)
