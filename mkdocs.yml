site_name: Observatory
site_description: Measure, correct and protect a training run.
use_directory_urls: false # so that the site also opens from files
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false # the site loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^on_(?!finding)"] # Trainer calls a callback's events, and a user does not
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Quickstart: index.md
  - Guides:
      - guides/loops.md
      - guides/checks.md
      - guides/check-a-script.md
      - guides/out-of-memory.md
      - guides/memory-use.md
      - guides/resume.md
      - guides/updates.md
      - guides/slow.md
      - guides/runs.md
      - guides/own-numbers.md
      - guides/alerts.md
      - guides/cluster.md
      - guides/pipeline.md
      - guides/front-ends.md
      - guides/extend.md
      - guides/gpu-check.md
  - Reference:
      - Settings: reference/settings.md
      - Findings: reference/findings.md
      - Metrics: reference/metrics.md
      - Spans: reference/spans.md
      - Command line: reference/cli.md
      - Python API: reference/api.md
      - reference/measurements.md
      - reference/exporters.md
      - reference/dashboards.md
      - reference/record.md
      - reference/checkpoint.md
  - limits.md
  - figures.md
  - Architecture: architecture.md
