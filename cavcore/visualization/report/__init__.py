"""The HTML pages and the text summary of a study, built from its tables and figures."""
