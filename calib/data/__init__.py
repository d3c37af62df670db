"""Data from any source, as batches of NumPy arrays in the order of a model's inputs."""

from calib.data.adapt import as_loader, random_loader
from calib.data.batch import Batch
from calib.data.folders import image_folder
from calib.data.loader import BatchedDataLoader, DataLoader
from calib.data.preprocess import Preprocess
from calib.data.recording import Recording, record

__all__ = [
    "Batch",
    "BatchedDataLoader",
    "DataLoader",
    "Preprocess",
    "Recording",
    "as_loader",
    "image_folder",
    "random_loader",
    "record",
]
