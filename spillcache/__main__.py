import sys

from spillcache._command import main

sys.exit(main())
