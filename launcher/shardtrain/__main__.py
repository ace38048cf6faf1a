"""For `python -m shardtrain`, and so for `torchrun -m shardtrain`."""

import sys

from shardtrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
