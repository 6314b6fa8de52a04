# The tools come from the extra `dev`, so that they are the versions that CI runs.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(cpp|hpp|inl|cu|cuh|h)$
      - {id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false}
      - id: imports
        name: import-linter
        entry: lint-imports --no-cache
        language: system
        types: [python]
        pass_filenames: false
