# Scrapes a server on this machine, or a job that runs with --listen 127.0.0.1:9464.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: tidegate
    static_configs:
      - targets: ["127.0.0.1:9464"]
    # For a server with a password:
    # authorization: { credentials_file: /etc/tidegate/password }
