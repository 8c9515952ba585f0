"""The stages of a study, which `run_study` and the workflow both run."""
