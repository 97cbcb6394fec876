site_name: esljax
site_description: The methods of The Elements of Statistical Learning as pure JAX functions
exclude_docs: "*.py*"
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Start here:
      - quickstart.md
      - jax.md
      - choosing.md
      - coming-from.md
      - book.md
  - Tutorials:
      - tutorials/table.md
      - tutorials/association-scan.md
      - tutorials/many-targets.md
      - tutorials/stability-selection.md
      - tutorials/many-series.md
      - tutorials/through-a-fit.md
      - tutorials/own-fit.md
  - Every fit:
      - fits.md
      - frames.md
      - formulas.md
      - groups.md
      - compiling.md
      - derivatives.md
      - precision.md
      - failures.md
      - saving.md
      - serving.md
      - scale.md
      - performance.md
  - Methods:
      - linear-models.md
      - glm.md
      - additive-models.md
      - survival-and-quantiles.md
      - subsets-and-directions.md
      - classification.md
      - inference.md
      - kernel-methods.md
      - kernel-machines.md
      - components-and-clusters.md
      - neighbours-and-bases.md
      - assessment.md
      - resampling.md
      - extending.md
  - With other libraries:
      - plots.md
      - sklearn.md
  - API reference:
      - reference/functions.md
      - reference/results.md
      - esljax.extend: reference/extend.md
      - esljax.plot: reference/plot.md
      - esljax.sklearn: reference/sklearn.md
  - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            extensions: [docs/fence_examples.py]
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
