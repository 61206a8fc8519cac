"""`python -m launchers` is `cil`. So is running this file, which then uses the packages beside it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = str(Path(__file__).resolve().parents[1])
    if root not in sys.path:
        sys.path.insert(0, root)
    from launchers.cli import main

    main()
