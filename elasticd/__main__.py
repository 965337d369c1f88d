"""`python -m elasticd`, which the installed systemd units run."""

import sys

from elasticd.cli import main

sys.exit(main())
