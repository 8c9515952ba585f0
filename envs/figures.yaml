channels:
  - conda-forge
dependencies:
  - python=3.12
  - h5py=3.16.0
  - jinja2=3.1.6
  - matplotlib-base=3.11.2
  - pandas=3.0.6
  - pyyaml=6.0.3
  - pydantic=2.14.1
