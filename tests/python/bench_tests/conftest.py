"""The benchmark's modules are imported from their folder, as its scripts import them."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3] / "bench"))
