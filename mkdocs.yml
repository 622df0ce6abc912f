site_name: stagelm
site_dir: build/docs
use_directory_urls: false # so that it opens from the disk
theme: readthedocs
validation:
  links: {anchors: warn, not_found: info} # the examples lie outside the manual
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: table
            filters: ["!^_", "!^on_", "!^setup$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - Manual:
      - tutorial.md
      - tutorial-teacher.md
      - training.md
      - tuning.md
      - data.md
      - audit.md
      - chat-templates.md
      - tokenizers.md
      - generation.md
      - evaluation.md
      - finetuning.md
      - teachers.md
      - shrinking.md
      - serving.md
      - preferences.md
      - decisions.md
      - abstaining.md
      - media.md
      - rollouts.md
      - drafts.md
      - devices.md
      - clusters.md
      - buckets.md
      - sharing.md
      - python.md
      - extending.md
      - performance.md
      - internals.md
  - Reference:
      - reference/jobs.md
      - reference/modules.md
      - reference/datamodules.md
      - reference/callbacks.md
      - reference/inference.md
      - reference/extending.md
