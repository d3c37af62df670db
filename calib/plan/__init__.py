"""From ranges to scales, to where a backend's rules put them, to a Q/DQ model."""
