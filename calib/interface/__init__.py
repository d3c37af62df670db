"""What a backend is, and how one is found by name. The backends themselves come later."""
