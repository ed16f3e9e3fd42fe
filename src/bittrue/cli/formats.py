"""bittrue formats"""

from bittrue.cli.options import Json
from bittrue.report.catalogue import format_tables, print_formats
from bittrue.report.output import print_json


def formats(as_json: Json = False) -> None:
    """List the element formats, the block schemes and the recipes."""
    (print_json if as_json else print_formats)(format_tables())
