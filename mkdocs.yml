# `make docs` builds this site.
site_name: tricaffe
site_dir: build/site
use_directory_urls: false
hooks: [docs/tools/site_hooks.py]
exclude_docs: |
  /tools/
  __pycache__/

nav:
  - Home: index.md
  - Guide:
      - pytorch.md
      - jax.md
      - roi_align.md
      - margin.md
      - heads.md
      - elementwise.md
      - detectors.md
      - roi_recipes.md
      - recipes.md
      - sharding.md
      - deploying.md
      - tuning.md
      - caffe.md
      - comparison.md
      - examples/index.md
      - CHANGELOG.md
  - Reference:
      - reference/torch.md
      - reference/nn.md
      - reference/optim.md
      - reference/jax.md
      - reference/tricaffe.md
  - Speed:
      - performance.md
      - performance_cpu.md
  - Contributing:
      - architecture.md
      - testing.md
      - kernels.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # the same anchors as on GitHub

plugins:
  - search:
      separator: '[\s\-.,()=]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [build/documented]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
