"""`python -m trio_agents`."""

import sys

from .cli import main

sys.exit(main())
