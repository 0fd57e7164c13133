site_name: shm-dataloader
nav:
  - index.md
  - loading.md
  - migration.md
  - randomness.md
  - resuming.md
  - pipes.md
  - shared-memory.md
  - frameworks.md
  - distributed.md
  - profiling.md
  - less-work.md
  - troubleshooting.md
  - benchmarks.md
  - limits.md
  - reference.md
  - internals.md
theme:
  name: readthedocs
validation:
  links:
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
