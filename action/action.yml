name: memleak gate
description: Run memleak's gate on an emulated GPU, without NVIDIA's libraries, and write the job's summary.
inputs:
  gpu:
    description: The card to emulate.
    default: h100
  install:
    description: What to install beside memleak, as arguments of `pip install`. Pin torch here, to a CUDA 13 build.
    default: torch
  keep:
    description: Packages of excluded.txt to install after all, such as triton or nvidia-cudnn-cu13.
    default: ""
  arguments:
    description: More arguments of `memleak gate`.
    default: ""
runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      env:
        INPUT: ${{ inputs.install }}
        KEEP: ${{ inputs.keep }}
      run: python "$GITHUB_ACTION_PATH/with_input.py" bash "$GITHUB_ACTION_PATH/install.sh"
    - name: Gate
      shell: bash
      env:
        GPU: ${{ inputs.gpu }}
        INPUT: ${{ inputs.arguments }}
      run: >-
        python "$GITHUB_ACTION_PATH/with_input.py"
        python -m memleak gate --gpu "$GPU" --markdown "$GITHUB_STEP_SUMMARY"
