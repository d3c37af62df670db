"""What each layer loses in INT8: measured for `inspect`, for `tune` and for a report."""
