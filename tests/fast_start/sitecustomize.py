"""scripts/test puts this on PYTHONPATH, so that every Python of the suite starts and ends sooner.

Importing torch creates millions of long-lived objects. With the default thresholds, the garbage
collector spends seconds on them during the import, and again at exit.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 50)
atexit.register(gc.freeze)
