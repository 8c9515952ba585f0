"""What the Snakemake rules need: keys, paths, resources, the results' state and the logger."""
