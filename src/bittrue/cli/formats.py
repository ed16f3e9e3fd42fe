"""bittrue formats"""

import bittrue as bt
from bittrue.cli.options import Json, Output
from bittrue.report.catalogue import print_formats


def formats(as_json: Json = False) -> None:
    """List the element formats, the block schemes and the recipes."""
    Output(as_json).print(bt.list_formats(), print_formats)
