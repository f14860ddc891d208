"""Starts the recorder in each Python process of a program. `kernelproof record` puts it on PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]

if sys.version_info >= (3, 11) and "KERNELPROOF_RECORDING" in os.environ:
    sys.path.insert(0, os.path.normpath(os.path.join(_HERE, "../../..")))
    import_module("kernelproof")
    del sys.path[0]
    import_module("kernelproof._recording.finding").start()

# The program's own sitecustomize, which this one hid, takes its place.
_this = sys.modules.pop("sitecustomize")
if find_spec("sitecustomize"):
    import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = _this
