"""Every private name, quirk and version difference of RLlib and Ray that the fronts need."""

import ray

from .versions import warn_if_untested

# Everything that uses RLlib imports this package, so a process is warned once.
warn_if_untested(ray.__version__)
