# For a Prometheus on the server's machine. docs/guides/monitoring.md says how to make the token, and how to scrape from elsewhere.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List every server. They all give the same figures, which the rules and the dashboard count once.
  # With `admin_tls`, uncomment three lines, and write https in the URL below. llmgw-ca.pem is what `llmgw ctl ca` prints.
  - job_name: llmgw
    # scheme: https
    # tls_config: {ca_file: llmgw-ca.pem}
    static_configs:
      - targets: ["127.0.0.1:9090"]

  - job_name: llmgw-nodes
    http_sd_configs:
      - url: http://127.0.0.1:9090/api/v1/prometheus/targets
        # tls_config: {ca_file: llmgw-ca.pem}
        refresh_interval: 1m
        authorization:
          type: Bearer  # Prometheus 2.42 leaves the default out of discovery requests
          credentials_file: llmgw.token
