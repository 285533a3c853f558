"""Sizes and durations as people write them."""

Size = int  # bytes
Duration = int  # seconds
