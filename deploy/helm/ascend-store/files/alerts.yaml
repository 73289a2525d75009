# Prometheus alerts for one pool. docs/guides/operations/alerts.md is the runbook.
# Every selector has the job name ascend-store, which the chart replaces with the release's own.
# The alerts drop the label `pod`, so that an alert keeps firing while its Pod is replaced.
groups:
  - name: ascend-store
    rules:
      - alert: AscendStoreNodeDown
        expr: max by (job, namespace, instance) (up{job="ascend-store"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the KV-cache pool's node {{ $labels.instance }}.
          runbook: docs/guides/operations/alerts.md#ascendstorenodedown

      # The last clause excludes sidecars, whose instance is the Pod's name. They end with the Pod.
      - alert: AscendStoreNodeGone
        expr: |
          group by (job, namespace, instance) (
            max_over_time(up{job="ascend-store"}[1h])
            unless on (instance) up{job="ascend-store"}
            unless on (instance)
              label_replace(max_over_time(up{job="ascend-store", pod!=""}[1h]), "instance", "$1", "pod", "(.+)")
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The host {{ $labels.instance }} has lost its node of the KV-cache pool.
          runbook: docs/guides/operations/alerts.md#ascendstorenodegone

      - alert: AscendStorePoolDown
        expr: |
          label_replace(
            absent(ascend_store_build_info{job="ascend-store"}), "namespace", "$1", "job", "(.+)/.+"
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape any node of the KV-cache pool {{ $labels.job }}.
          runbook: docs/guides/operations/alerts.md#ascendstorepooldown

      - alert: AscendStoreNodeDraining
        expr: max by (job, namespace, instance) (ascend_store_draining{job="ascend-store"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.instance }} is still draining, and stores no new pages.
          runbook: docs/guides/operations/alerts.md#ascendstorenodedraining

      # This uses an average, so that a flapping tier still counts as down.
      - alert: AscendStoreBackendDown
        expr: |
          max by (job, namespace, instance) (
            avg_over_time(ascend_store_breaker_open{job="ascend-store", tier!="disk"}[3m])
          ) > 0.5
        for: 4m
        labels: {severity: warning}
        annotations:
          summary: The backend is down for {{ $labels.instance }}.
          runbook: docs/guides/operations/alerts.md#ascendstorebackenddown

      - alert: AscendStoreDiskDown
        expr: |
          max by (job, namespace, instance) (
            avg_over_time(ascend_store_breaker_open{job="ascend-store", tier="disk"}[3m])
          ) > 0.5
        for: 4m
        labels: {severity: warning}
        annotations:
          summary: The disk tier of {{ $labels.instance }} is down.
          runbook: docs/guides/operations/alerts.md#ascendstorediskdown

      - alert: AscendStoreDiskFolderDown
        expr: |
          max by (job, namespace, instance) (
            avg_over_time(ascend_store_disk_folders_down{job="ascend-store"}[3m])
          ) > 0.5
        for: 4m
        labels: {severity: warning}
        annotations:
          summary: A folder of the disk tier of {{ $labels.instance }} is out of service.
          runbook: docs/guides/operations/alerts.md#ascendstorediskfolderdown

      - alert: AscendStoreFleetDown
        expr: max by (job, namespace, instance) (ascend_store_fleet_up{job="ascend-store"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.instance }} cannot reach the fleet's Redis.
          runbook: docs/guides/operations/alerts.md#ascendstorefleetdown

      - alert: AscendStoreChecksumFailures
        expr: |
          sum by (job, namespace, instance, tier) (
            increase(ascend_store_pages_corrupt_total{job="ascend-store"}[30m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Pages from the tier {{ $labels.tier }} have failed their checksum on {{ $labels.instance }}.
          runbook: docs/guides/operations/alerts.md#ascendstorechecksumfailures

      # The excluded reasons are routine, or result from an operator's command.
      - alert: AscendStoreSavesShed
        expr: |
          60 * sum by (job, namespace, instance, reason) (
            rate(ascend_store_saves_dropped_total{
              job="ascend-store",
              reason!~"blocks_gone|cancelled|declined|draining|over_quota|switched_off"
            }[5m])
          ) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Engines on {{ $labels.instance }} drop {{ $value | printf "%.0f" }} saves a minute,
            with the reason {{ $labels.reason }}.
          runbook: docs/guides/operations/alerts.md#ascendstoresavesshed

      - alert: AscendStoreWritesShed
        expr: |
          1 - sum by (job, namespace, instance, tier) (
            rate(ascend_store_pages_written_total{job="ascend-store"}[5m])
          ) / sum by (job, namespace, instance, tier) (
              rate(ascend_store_pages_written_total{job="ascend-store"}[5m])
            + rate(ascend_store_pages_shed_total{job="ascend-store"}[5m])
            + rate(ascend_store_pages_refused_total{job="ascend-store"}[5m])
            + rate(ascend_store_pages_failed_total{job="ascend-store"}[5m])
          ) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the pages of {{ $labels.instance }} never reach
            the tier {{ $labels.tier }}.
          runbook: docs/guides/operations/alerts.md#ascendstorewritesshed

      # The metric covers 24 hours, and a budget can save up only one day's writes. So a node that
      # keeps to its rating cannot stay above 1.5 times that for a whole day.
      - alert: AscendStoreDiskWearsOut
        expr: |
          max by (job, namespace, instance) (ascend_store_drive_writes_per_day{job="ascend-store"})
          > 1.5 * max by (job, namespace, instance) (ascend_store_rated_drive_writes_per_day{job="ascend-store"})
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: >-
            The disk tier of {{ $labels.instance }} makes {{ $value | printf "%.1f" }} drive writes
            per day, which is more than its drives are rated for.
          runbook: docs/guides/operations/alerts.md#ascendstorediskwearsout

      # Fires if the hit rate is under half of its 6-hour baseline, the baseline is above 10%, and
      # engines look up more than 100 tokens a second.
      - alert: AscendStoreHitsFell
        expr: |
          sum by (job, namespace) (rate(ascend_store_tokens_hit_total{job="ascend-store"}[15m]))
          / (sum by (job, namespace) (rate(ascend_store_tokens_asked_total{job="ascend-store"}[15m])) > 100)
          < 0.5 * (
            sum by (job, namespace) (rate(ascend_store_tokens_hit_total{job="ascend-store"}[6h] offset 30m))
            / sum by (job, namespace) (rate(ascend_store_tokens_asked_total{job="ascend-store"}[6h] offset 30m))
            > 0.1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.job }} has fallen by over half, to {{ $value | humanizePercentage }}.
          runbook: docs/guides/operations/alerts.md#ascendstorehitsfell

      # A namespace counts for an hour after its last engine stops. The 90 minutes therefore let a
      # rollout of under half an hour pass without an alert.
      - alert: AscendStoreNearMiss
        expr: max by (job, namespace) (ascend_store_near_miss_namespaces{job="ascend-store"}) > 0
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: Engines of one model in {{ $labels.job }} differ in a setting, and share no page.
          runbook: docs/guides/operations/alerts.md#ascendstorenearmiss

      - alert: AscendStoreLeasesStuck
        expr: max by (job, namespace, instance) (ascend_store_oldest_lease_seconds{job="ascend-store"}) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A worker has had a lease on the memory of {{ $labels.instance }} for {{ $value | humanizeDuration }}.
          runbook: docs/guides/operations/alerts.md#ascendstoreleasesstuck
