"""`anyattn run` puts this folder on PYTHONPATH, and Python then runs this file at the start of each process.

A child may be another Python, of any age and without anyattn.
"""

import importlib.util
import sys
from pathlib import Path

# The program sees its usual path, and the import at the end finds the file that this one hides.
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
