# Prometheus alert rules for clicktally. The servers of one deployment must share the label `job`.
groups:
  - name: clicktally
    rules:
      - alert: ClicktallyNoWriter
        expr: sum by (job) (clicktally_shared_log_writer * (1 - clicktally_shared_log_failing)) == 0
        for: 30s
        labels: { severity: page }
        annotations: { summary: "No server can write the shared log, so writes are refused." }
      - alert: ClicktallyNoStandby
        expr: count by (job) (clicktally_shared_log_lag_seconds < 30) < 2
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "No current standby could take over from the writer." }
      - alert: ClicktallyServerBehind
        expr: clicktally_shared_log_lag_seconds > 30
        for: 1m
        labels: { severity: page }
        annotations: { summary: "This server answers reads from an old epoch." }
      - alert: ClicktallyWriterKeepsChanging
        expr: changes(clicktally_shared_log_term[15m]) > 3
        labels: { severity: ticket }
        annotations: { summary: "The store or the writer is too slow for --failover-after." }
      - alert: ClicktallyCheckpointsFailing
        expr: clicktally_shared_log_checkpoint_failing == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "No checkpoint reaches the store, so the shared log grows." }
      - alert: ClicktallyDiskFailing
        expr: clicktally_log_failing == 1 or clicktally_state_failing == 1
        for: 1m
        labels: { severity: page }
        annotations: { summary: "The data folder cannot be written." }
      - alert: ClicktallyArchiveFailing
        expr: clicktally_archive_failing == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "The archive cannot be written, so the log grows." }
      - alert: ClicktallyFeedFailing
        expr: clicktally_source_failing == 1 or clicktally_source_stopped == 1 or clicktally_sink_failing == 1
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "A source or a sink does not work." }
      - alert: ClicktallyLinksLost
        expr: increase(clicktally_links_total{outcome="lost"}[5m]) > 0
        labels: { severity: page }
        annotations: { summary: "People were redirected, and their clicks could not be logged." }
      - alert: ClicktallyModelFailing
        expr: clicktally_model_failing == 1 or increase(clicktally_model_skipped_minutes_total[15m]) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "Clicks are billed without a score." }
      - alert: ClicktallyDrift
        expr: clicktally_drift_rows > 0
        labels: { severity: page }
        annotations: { summary: "The served counts differ from a recount." }
