"""The mirror's process. It is run as a file, and uses the packages beside it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from harness.tracking.process import main

    main()
