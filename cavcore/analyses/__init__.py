"""The analyses of a study. Each declares its settings and its tables, and computes records."""
