"""`python -m elasticd`, which the installed systemd units run."""

import sys

from elasticd.cli.dispatch import main

sys.exit(main())
