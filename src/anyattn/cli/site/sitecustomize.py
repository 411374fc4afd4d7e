"""`anyattn run` puts this folder on PYTHONPATH, and Python then runs this file at the start of each process.

A child process may run another Python, which may be old or lack anyattn, so this file uses only plain syntax.
"""

import importlib.util
import sys
from pathlib import Path

# Remove this folder, so that the program sees its usual sys.path and the last import finds any other sitecustomize.
sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).parent]

if importlib.util.find_spec("anyattn") is None:
    sys.stderr.write("anyattn: not installed for " + sys.executable + ", which runs without it\n")
else:
    from anyattn.cli import startup

    startup.start()

_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is None:
    sys.modules[__name__] = _this
else:
    importlib.import_module(__name__)
