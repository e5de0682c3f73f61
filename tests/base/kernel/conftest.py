"""On x86-64 these tests fail if the kernel was not built. No other CPU has one."""

import platform

collect_ignore_glob = [] if platform.machine() == "x86_64" else ["test_*.py"]
