channels:
  - conda-forge
dependencies:
  - python=3.12
  - filelock=4.2.0
  - h5py=3.16.0
  - numba=0.68.0
  - scikit-learn=1.9.1
  - scipy=1.17.1
  - threadpoolctl=3.7.0
  - tqdm=4.70.1
  - pydantic=2.14.1
