"""Labels that are kept beside the samples: in a list, in a `.npy` file, or in folder names."""
