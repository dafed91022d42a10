site_name: hushgrad
theme: readthedocs

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - Choosing settings: choosing-settings.md
      - Fine-tuning with one command: finetuning.md
      - Tasks and their columns: finetuning-tasks.md
      - Evaluating and predicting: evaluating.md
      - Files, chats and samples: data-files.md
      - Synthetic data: synthetic-data.md
      - Coming from Opacus: opacus.md
      - Hugging Face and TRL: hugging-face.md
      - Examples and recipes: recipes.md
  - Privacy:
      - The guarantee: guarantee.md
      - The privacy report: privacy-report.md
      - Correlated noise: correlated-noise.md
  - Models and machines:
      - Supported models: supported-models.md
      - Speed and memory: speed-and-memory.md
      - Distributed training: distributed.md
      - Recommendation models: recommendation.md
  - Look up:
      - Reference: reference.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
