# `make docs` first copies the pages and the files that they link to into one folder, as MkDocs needs them.
site_name: lightning_inputgrad
docs_dir: build/manual
site_dir: build/site
theme: readthedocs

nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Recipes:
      - PDEs: docs/recipes-pdes.md
      - Other models: docs/recipes-models.md
      - Several ranks: docs/recipes.md
      - Fabric and plain loops: docs/fabric.md
      - Notebooks: docs/notebooks.md
      - Examples: docs/examples.md
      - From hand-written workarounds: docs/migrating.md
  - Guides:
      - The callback: docs/api.md
      - Several ranks: docs/distributed.md
      - Derivative operators: docs/ops.md
      - Across processes: docs/remote.md
      - What the plugin changes: docs/changes.md
      - Troubleshooting: docs/troubleshooting.md
      - Performance: docs/performance.md
  - Reference: docs/reference.md
  - Project:
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md

# Under `--strict`, each of these fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
