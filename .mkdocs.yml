site_name: trio_agents
theme:
  name: material
  font: false
exclude_docs: |
  examples/support_desk/
  __pycache__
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
  - Start: [tutorial.md, quick-start.md, examples.md, support-desk.md]
  - Agents:
      - tools.md
      - streaming.md
      - structured-output.md
      - partial-output.md
      - services.md
      - memory.md
      - loop.md
      - cost.md
      - guardrails.md
      - listeners.md
      - pipelines.md
      - testing.md
  - Effects: [cancellation.md, transactions.md, approvals.md, files.md]
  - Models: [providers.md, models.md, routing.md, local-model.md]
  - Durability: [durability.md, stores.md, background.md, production.md, temporal.md]
  - Documents: [retrieval.md, ingestion.md]
  - Your stack: [web.md, web-clients.md, console.md, mcp.md, asyncio.md, opentelemetry.md, cli.md]
  - Reference:
      - api.md
      - rules.md
      - limits.md
      - performance.md
      - architecture.md
      - extending.md
      - coming-from-pydantic-ai.md
      - coming-from-langchain.md
      - changelog.md
