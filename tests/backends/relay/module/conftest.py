from calib.backends.relay.library import has_relay

# These tests import Relay themselves, so they run under the interpreter that has it.
collect_ignore_glob = [] if has_relay() else ["*.py"]
