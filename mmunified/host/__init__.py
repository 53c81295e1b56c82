"""Every adaptation to mmdet, MMEngine and mmcv. Importing the package applies them.

The modules that `_mmunified_startup` imports on its own must not import mmunified.
"""

import _mmunified_startup  # noqa: F401  Python reads no .pth file for a folder on PYTHONPATH.
from mmunified.host import configs, default_hooks, distributed, new_python, old_format, safe_globals

__all__ = ["configs", "default_hooks", "distributed", "new_python", "old_format", "safe_globals"]
