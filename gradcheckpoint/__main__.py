import sys

from gradcheckpoint.cli import main

sys.exit(main())
