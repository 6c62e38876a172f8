"""`python -m regard`."""

import sys

from regard._cli import main

sys.exit(main())
