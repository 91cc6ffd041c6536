"""`completion`: a shell's completion script."""

from argparse import Namespace

from ..output import Show
from ..parser import build_parser


def completion(args: Namespace, show: Show) -> None:
    """Show the script that completes commands and options in a shell."""
    import shtab

    script = shtab.complete(build_parser(), args.shell)
    show({"script": script}, script)
