import sys

from te_attn._cli import main

sys.exit(main())
