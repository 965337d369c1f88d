import sys

from elasticd.cli.dispatch import main

sys.exit(main())
