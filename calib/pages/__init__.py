"""Pages to read, as HTML and Markdown. Results describe theirs in blocks that hold plain text."""
