"""Hugging Face models: their graphs, the feeds for those, and generating with them.

transformers and torch are imported only once a model is loaded.
"""

from calib.huggingface.folder import open_folder
from calib.huggingface.pretrained import Pretrained
from calib.huggingface.sources import load

__all__ = ["Pretrained", "load", "open_folder"]
