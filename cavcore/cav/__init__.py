"""CAV fitting on arrays. This package reads no files and runs no model."""
