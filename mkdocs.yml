site_name: distlab
site_description: Run a distributed training job on a simulated cluster, and learn what would go wrong on a real one
# Pages are files, so their links also work without a web server. Search needs one.
use_directory_urls: false
strict: true
exclude_docs: |
  __pycache__/
  *.egg-info/
  build/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [tests/manual/site_hooks.py]
plugins: [search]

theme:
  name: material
  # The reader's own fonts, so that the site fetches nothing.
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/first-audit.md
      - start/tutorial.md
      - start/own-job.md
  - How-to:
      - how-to/audit.md
      - how-to/ddp.md
      - how-to/frameworks.md
      - how-to/ray.md
      - how-to/slurm.md
      - how-to/launchers.md
      - how-to/kubernetes-manifests.md
      - how-to/debugging.md
      - how-to/hunt.md
      - how-to/faster-runs.md
      - how-to/pytest.md
      - how-to/ci.md
      - how-to/images.md
      - how-to/kubernetes-runtime.md
      - how-to/write-a-check.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/scenarios.md
      - reference/verdicts.md
      - reference/findings.md
      - reference/output.md
      - Checks:
          - reference/checks/run.md
          - reference/checks/files.md
          - reference/checks/training.md
          - reference/checks/gradients.md
          - reference/checks/evaluation.md
          - reference/checks/resume.md
          - reference/checks/metrics.md
      - The simulated cluster:
          - reference/nodes.md
          - reference/gpus.md
          - reference/conditions.md
          - reference/nfs.md
          - reference/faults.md
          - reference/triggers.md
          - reference/slurm.md
      - reference/python.md
      - reference/events.md
      - reference/gallery.md
  - Design:
      - design/limits.md
      - design/testing.md
      - design/benchmarks.md
      - design/architecture.md
      - design/decisions.md
      - design/warm-starts.md
      - design/extending.md
