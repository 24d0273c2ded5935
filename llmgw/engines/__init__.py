"""What llmgw knows about each engine: one folder each, behind `protocol.Engine`. Pure."""
