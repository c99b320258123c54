"""``python -m inductor_dedup``."""

import sys

from .cli import main

sys.exit(main())
