site_name: trio_agents
theme:
  name: material
  font: false
exclude_docs: examples/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            members_order: alphabetical
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Agents:
      - quick-start.md
      - tools.md
      - files.md
      - streaming.md
      - cancellation.md
      - structured-output.md
      - partial-output.md
      - services.md
      - memory.md
      - guardrails.md
      - listeners.md
      - pipelines.md
      - testing.md
  - Models: [providers.md, models.md, routing.md, local-model.md]
  - Durability: [durability.md, temporal.md]
  - Documents: [retrieval.md, ingestion.md]
  - Your stack: [web.md, web-clients.md, console.md, mcp.md, asyncio.md, opentelemetry.md, cli.md]
  - support-desk.md
  - Reference:
      - api.md
      - limits.md
      - performance.md
      - architecture.md
      - coming-from-langchain.md
      - changelog.md
