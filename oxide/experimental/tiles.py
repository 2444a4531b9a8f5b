"""Another name for `ox.tiles`."""

import sys

from oxide.lang import tiles
from oxide.lang.tiles import *  # noqa: F403
from oxide.lang.tiles import __all__ as __all__

sys.modules[__name__] = tiles
