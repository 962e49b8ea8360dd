"""The IR, its passes, code generation and the runtime."""
