"""The schema of a study's config, with every default. config/README.md documents the keys."""
