# Scrapes a job that runs with --listen 127.0.0.1:9464.
scrape_configs:
  - job_name: tidegate
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9464"]
