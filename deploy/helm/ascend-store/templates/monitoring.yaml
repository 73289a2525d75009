{{- $metrics := .Values.metrics -}}
{{- $job := printf "%s/%s" .Release.Namespace (include "ascend-store.name" .) -}}
{{- if $metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "ascend-store.metadata" (list . "node" $metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ascend-store.selector" (list . "node") | nindent 6 }}
  podMetricsEndpoints:
    - port: pool-metrics
      interval: {{ $metrics.podMonitor.interval }}
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
        # Set `instance` to the node's name in the admin API.
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_{{ eq .Values.mode "sidecar" | ternary "name" "node_name" }}]
{{- end }}
{{- if $metrics.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "ascend-store.metadata" (list . "alerts" $metrics.rules.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="ascend-store"` (printf `job="%s"` $job) | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
{{- /* Grafana's sidecar puts all dashboards in one folder, so the name must be unique. */}}
{{- $uid := printf "ascend-store-%s" (sha256sum $job | trunc 12) }}
{{- $board := .Files.Get "files/dashboard.json" | mustFromJson }}
{{- $_ := mergeOverwrite $board (dict "uid" $uid "title" (printf "KV-cache pool %s" $job)) }}
{{- range $board.templating.list }}
{{- if eq .name "job" }}{{ $_ := set . "current" (dict "text" $job "value" $job) }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "ascend-store.metadata" (list . "dashboard" $metrics.dashboard.labels) | nindent 2 }}
data:
  {{ $uid }}.json: {{ toJson $board | quote }}
{{- end }}
