import shutil
import sys

import pytest


def require_bash():
    if sys.platform == "win32":
        pytest.skip("on Windows, `bash` starts WSL, which has other paths")
    if not shutil.which("bash"):
        pytest.skip("no bash")
