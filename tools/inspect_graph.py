"""Run ``gradcheckpoint inspect`` from a clone, with no install.

python tools/inspect_graph.py model.ckpt.meta --memory auto --html report.html
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gradcheckpoint.cli import main

if __name__ == "__main__":
    sys.exit(main(["inspect", *sys.argv[1:]]))
