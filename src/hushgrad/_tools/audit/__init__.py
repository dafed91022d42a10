"""An empirical check of the claimed ε, in one run. `canaries` plays the game, and `bounds` scores it."""

from hushgrad._tools.audit.run import Audit, audit
