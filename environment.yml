name: specdec-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch>=2.6
  - transformers>=5.24,<6
  - matplotlib-base>=3.8
  - ipywidgets>=8,<9
  - jupyterlab>=4.2,<5
  - psutil>=5.9
  - tqdm>=4.66
  - pip
  - pip:
      - --editable .
