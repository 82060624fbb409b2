name: Multi-GPU

# Not on pull requests: they would run a stranger's code on the self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: multi-gpu

jobs:
  smoke:
    runs-on: [self-hosted, linux, multi-gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make smoke ARGS=--require-gpus
      - run: make test ARGS="-m gpu"
