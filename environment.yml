# All that Binder needs. Elsewhere: `micromamba create -f environment.yml`, in this folder.
name: gpukit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # the newest that Binder's builder accepts
  # Binder has no GPU. Lavapipe runs the real kernels on the CPU, and nothing else brings in the loader.
  - mesa-lavapipe
  - libvulkan-loader
  - pip
  - pip:
      - .[lab]
