# Prometheus rules for one pool. docs/guides/operations/alerts.md says what to do about each.
# Every selector names the job, which the chart replaces with the release's own.
# No alert keeps the label `pod`, so one goes on firing while its Pod is replaced.
groups:
  - name: ascend-store
    rules:
      - alert: AscendStoreNodeDown
        expr: max by (job, namespace, instance) (up{job="ascend-store"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pool's node {{ $labels.instance }} does not answer.
          runbook: docs/guides/operations/alerts.md#ascendstorenodedown

      # The last clause leaves out sidecars: they go by their Pod's name, and leave with their engine.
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
          summary: The host {{ $labels.instance }} had a node of the pool within the hour, and has none.
          runbook: docs/guides/operations/alerts.md#ascendstorenodegone

      - alert: AscendStorePoolDown
        expr: |
          label_replace(
            absent(ascend_store_build_info{job="ascend-store"}), "namespace", "$1", "job", "(.+)/.+"
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No node of the pool {{ $labels.job }} answers.
          runbook: docs/guides/operations/alerts.md#ascendstorepooldown

      - alert: AscendStoreNodeDraining
        expr: max by (job, namespace, instance) (ascend_store_draining{job="ascend-store"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.instance }} has been left draining, and stores nothing.
          runbook: docs/guides/operations/alerts.md#ascendstorenodedraining

      # An average, so that a tier that keeps coming back for a moment still counts as down.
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

      - alert: AscendStoreFleetDown
        expr: max by (job, namespace, instance) (ascend_store_fleet_up{job="ascend-store"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.instance }} does not reach the fleet's Redis.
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

      # The reasons that are left out are routine, or what an operator has asked for.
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
            as {{ $labels.reason }}.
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

      # Under half of what it was, if that was above 10%, and with enough traffic to judge by.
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

      # A namespace counts for an hour after its last engine, so a quick rollout stays below this.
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
          summary: A worker has held memory of {{ $labels.instance }} for {{ $value | humanizeDuration }}.
          runbook: docs/guides/operations/alerts.md#ascendstoreleasesstuck
