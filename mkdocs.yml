site_name: cvxkernel
theme:
  name: readthedocs
extra_css:
  - tables.css
nav:
  - index.md
  - models.md
  - gallery.md
  - derivatives.md
  - mathematics.md
  - losses.md
  - writing-a-loss.md
  - rowwise.md
  - printed-duals.md
  - cross-check.md
  - solvers.md
  - estimators.md
  - saved-models.md
  - scale-out.md
  - benchmarks.md
  - troubleshooting.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            merge_init_into_class: true
