site_name: marl
site_description: Multi-agent reinforcement learning on simulators, on Ray RLlib
site_dir: site
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/

# Any dead link or anchor, and any page missing from `nav`, fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Bring your own env: envs.md
      - See through a vision model: perception.md
      - Record steps and learn from them: recordings.md
      - Simulators and vision models: simulators.md
      - Game engines: engines.md
      - Teams and networks: teams.md
      - Train, evaluate and resume: runs.md
      - Sweeps and reports: sweeps.md
      - Python and Tune: python.md
      - Port a Ray 1.x script: porting.md
      - Your own ideas: extending.md
      - Step envs in parallel: stepping.md
      - Speed up a run: speed.md
      - Use GPUs: devices.md
      - Use several machines: clusters.md
  - Bundled tasks:
      - Active pose: active-pose.md
      - Active pose with your own scene: active-pose-own.md
      - Doom team: doom-team.md
  - Reference:
      - Settings: settings.md
      - Python API: api.md
      - Algorithms:
          - QMIX: algorithms/qmix.md
          - VDN: algorithms/vdn.md
          - DQN: algorithms/dqn.md
          - PPO: algorithms/ppo.md
          - MAPPO: algorithms/mappo.md
          - MASAC: algorithms/masac.md
          - Behaviour cloning: algorithms/bc.md
      - Faults: faults.md
      - Secrets: secrets.md
      - Stored formats: formats.md
  - Results: results.md
  - Ablations: ablations.md
  - Performance: performance.md
  - Project:
      - Changelog: CHANGELOG.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md

theme:
  name: readthedocs
  highlightjs: false  # it would load from another host
extra_css: [site.css]

hooks: [docs/site_hooks.py]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as GitHub's

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # parse the source, and never import it
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
