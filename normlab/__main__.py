import sys

from normlab.cli.main import main

sys.exit(main())
