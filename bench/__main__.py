import sys

from kungfu.bench.main import main

sys.exit(main())
