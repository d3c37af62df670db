"""The samples that quantization hurt most, for the report's page."""
