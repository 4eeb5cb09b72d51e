site_name: rewardkit
site_description: Reward models and preference alignment in Python
site_dir: build/site
use_directory_urls: false  # so that the pages also open as plain files
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
  /example-plugin/

theme:
  name: readthedocs
  highlightjs: false  # it comes from another host, so Pygments colours the code
  prev_next_buttons_location: bottom
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that a heading has when its file is read in the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# An entry that ends in a slash stands for every page of that folder.
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/preferences-to-policy.md
      - tutorials/reasoning.md
      - tutorials/agent.md
      - tutorials/judge.md
      - tutorials/audit-and-harden.md
      - tour.md
  - How-to guides:
      - Starting:
          - from-trl.md
          - python.md
          - faults.md
      - Data:
          - data.md
          - templates.md
          - preview.md
      - Rewards:
          - rewards.md
          - verifiers.md
          - code.md
          - published.md
          - evaluation.md
          - serving.md
          - elsewhere.md
      - Judges:
          - judges.md
          - hosted.md
          - steps.md
          - generate-verify-keep.md
      - Training:
          - training.md
          - watching.md
          - checkpoints.md
          - fine-tuning.md
          - generation.md
          - agents.md
          - search.md
      - Kinds of reward model:
          - regression.md
          - process.md
          - mixture.md
          - critique.md
      - Reward hacking:
          - hacking.md
          - audit.md
          - harden.md
          - ensembles.md
          - integrity.md
      - Scaling up:
          - scaling.md
          - asynchronous.md
          - gpu-checks.md
      - Extending:
          - adding-a-method.md
          - learners.md
          - guided-rollouts.md
          - token-level.md
          - recipes.md
          - development.md
  - Explanations:
      - choosing-a-reward.md
      - methods.md
      - families.md
      - architecture.md
      - performance.md
      - results.md
  - Reference:
      - reference.md
      - reference/specs.md
      - reference/metrics.md
      - reference/python.md
      - reference/extend.md
      - Details: details/
      - Files of the repository: repository/
