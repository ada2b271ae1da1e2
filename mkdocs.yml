site_name: bertjax
site_description: A TPU-first JAX/Flax stack for BERT, GPT, GPT-2 and their successors
site_dir: build/site
use_directory_urls: false  # So that the site can be read from a folder, with no server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

# Adds the README, the changelog, the generated reference and the source files that pages link to.
hooks: [scripts/manual_site.py]
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

nav:
  - index.md
  - Tutorials:
      - own-bert.md
      - own-gpt2.md
      - own-classifier.md
      - own-search.md
      - own-completions.md
      - own-task.md
      - Notebook: colab.ipynb
  - How to:
      - installing.md
      - checking.md
      - migrating.md
      - pretraining.md
      - modern.md
      - branching.md
      - optimizers.md
      - scaling.md
      - comparing.md
      - from-python.md
      - hosts.md
      - cloud.md
      - planning.md
      - storage.md
      - finetuning.md
      - decisions.md
      - splits.md
      - scores.md
      - long-texts.md
      - embedders.md
      - search.md
      - zero-shot.md
      - using.md
      - exchange.md
      - serving.md
      - adapting.md
      - probing.md
      - reproducing.md
      - extending.md
      - contributing.md
  - Explanations:
      - tour.md
      - architecture.md
      - kernels.md
      - performance.md
      - results.md
      - tables.md
  - Reference:
      - commands.md
      - settings.md
      - python.md
      - corpus.md
      - labelled-files.md
      - sources.md
      - tokenizers.md
      - benchmarks.md
      - limits.md
      - formats.md
      - changelog.md
