# torchkiln replaces the context.
context:
  version: 3.1.0
  build_string: "0"

package:
  name: hjson-py
  version: ${{ version }}

source:
  path: ../sources/hjson-${{ version }}.tar.gz

build:
  string: ${{ build_string }}
  noarch: python
  script: python -m pip install --no-deps --no-build-isolation --no-index .
  python:
    entry_points:
      - hjson = hjson.tool:main

requirements:
  host:
    - pip
    - python 3.11.*
    - setuptools
  run:
    - python >=3.9

about:
  summary: The Hjson parser that DeepSpeed reads its settings with
  license: MIT
  license_file: LICENSE.txt
