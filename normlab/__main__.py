import sys

from normlab.publish.cli import main

sys.exit(main())
