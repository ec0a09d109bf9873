"""Print what built this package, as JSON."""

import json

from . import info

print(json.dumps(info(), indent=2))
