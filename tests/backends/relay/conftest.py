from calib.backends.relay.library import has_relay

# These import tvm.relay, so only the Relay interpreter can collect them.
collect_ignore = [] if has_relay() else ["native"]
