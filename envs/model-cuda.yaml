channels:
  - conda-forge
dependencies:
  - python=3.12
  - charset-normalizer=3.5.2
  - h5py=3.16.0
  - pandas=3.0.6
  - pooch=1.9.0
  - psutil=7.2.2
  - pyarrow-core=25.0.0
  - libparquet=25.0.0
  - pydantic=2.14.1
  - pytorch-gpu=2.13.0
  - timm=1.0.27
  - torchvision=0.28.0
  - transformers=5.17.0
  - scipy=1.17.1
  - threadpoolctl=3.7.0
