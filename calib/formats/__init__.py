"""How numbers are stored in few bits: a `Format`, and with its scales an `Encoding`."""

from calib.formats.encoding import Encoding, QParams, Stored
from calib.formats.format import Format, LayerFormat

__all__ = ["Encoding", "Format", "LayerFormat", "QParams", "Stored"]
