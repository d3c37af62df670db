"""The interface that backends implement, and finding a backend by name."""
