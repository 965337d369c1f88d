# A starting point. The nodes need `metrics_addr = "0.0.0.0:9617"` to be reached from another host.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: elasticd-dpo
    scrape_interval: 15s
    static_configs:
      - targets: ["localhost:9617"]
