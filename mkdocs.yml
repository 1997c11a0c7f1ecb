site_name: alti-lens
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
hooks: [docs/hooks.py]
exclude_docs: '*.py'
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/hooks.py:FencedExamples"]
            filters: ["!^_"]
            inherited_members: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_options: {warnings: false}
nav:
  - index.md
  - Using it: [guide.md, circuits.md, graphs.md, pictures.md, datasets.md, gallery.md]
  - Looking up: [methods.md, models.md, api.md, reference.md, glossary.md, formats.md, changelog.md]
  - Measurements: [evaluation.md, performance.md, npi.md]
  - Working on it: [architecture.md, contributing.md]
