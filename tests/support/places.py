import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("BITTRUE_CAPTURES") or ROOT.parent / "shared")  # other people's data
