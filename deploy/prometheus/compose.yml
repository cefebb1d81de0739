# Prometheus's configuration within ../compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: tidegate
    static_configs:
      - targets: ["tidegate:9464"]
    authorization: { credentials_file: /run/secrets/password }
