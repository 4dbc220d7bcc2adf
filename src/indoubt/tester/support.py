"""Where a check can run. This file loads on any system."""

import sys

from indoubt.common.inputs import InputError

HOW_TO_USE_DOCKER = (
    "Run it in a container. Build the image once, in indoubt's checkout, and then run it in the agent's folder:\n"
    "  docker build -t indoubt .\n"
    '  docker run --rm -v "${PWD}:/project" indoubt check'
)


def need_linux() -> None:
    if sys.platform != "linux":
        raise InputError(f"only Linux can hold an agent under test. {HOW_TO_USE_DOCKER}")
