name: Install
description: Puts the suite and tox into .venv, on top of the torch that the runner's python3 has.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 bootstrap.py --version
        .venv/bin/python -m pip install "tox>=4.21"
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
