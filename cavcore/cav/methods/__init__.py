"""One module per CAV method, each defining `METHOD`; `cavcore.config.defaults` lists them."""
