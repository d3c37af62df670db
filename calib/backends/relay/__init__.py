"""TVM 0.14 to 0.19 (Relay), in this interpreter or in another."""

from calib.backends.relay.backend import RelayBackend

__all__ = ["RelayBackend"]
