"""People in a running cluster: shells on its nodes, and debugger prompts from its ranks."""
