import gc
import os
import signal

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before any framework is imported, and inherited by every child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
os.environ["CALIB_CACHE_DIR"] = ""  # Tests leave the home folder alone, and always compile.

# Tests run side by side, so a thread that spins while it waits takes a core from another test.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"

_LONGEST = ("test_real_models.py", "test_examples.py", "test_installed.py", "test_tutorial.py")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker ends up running one of them alone."""
    items.sort(key=lambda item: item.path.name not in _LONGEST)


def pytest_collection_finish():
    """The frameworks are imported by now, and every full garbage collection would visit them."""
    gc.freeze()
