"""Small tools that know nothing of llmgw: errors, files, event loops and logs."""
