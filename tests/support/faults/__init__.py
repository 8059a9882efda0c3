"""Faults in a real server's processes. Python runs the sitecustomize.py beside this file in each as it starts."""

import os
from pathlib import Path

SLOW_TOKEN, SLOW_S = 777, 4
UNLUCKY_PROMPT = [13] * 13


def injecting(kind):
    """The environment for it."""
    here = Path(__file__).parent
    return {"PYTHONPATH": os.pathsep.join(map(str, [here, here.parents[2]])), "FAULTS": kind}
