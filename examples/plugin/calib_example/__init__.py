"""A plugin for calib. Each part has its own module, so asking for one imports no other."""
