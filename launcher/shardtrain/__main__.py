"""For `python -m shardtrain`, and so for `torchrun -m shardtrain`."""

import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first among the places to import from, and it may be a stranger's.
    if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]
    from shardtrain.cli.main import main

    sys.exit(main())
