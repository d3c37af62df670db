"""Where a compiled model's time goes, and how far each kernel is from its roofline."""
