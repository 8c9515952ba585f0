"""The public calls. They only translate their arguments for the packages below."""
