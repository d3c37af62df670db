import os
import signal

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before any framework is imported, and inherited by every child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
os.environ["CALIB_CACHE_DIR"] = ""  # Tests leave the home folder alone, and always compile.
