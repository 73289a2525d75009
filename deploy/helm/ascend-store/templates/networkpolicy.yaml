{{- /* Probes need no rule: a NetworkPolicy never blocks traffic from the Pod's own host. */ -}}
{{- $policy := .Values.networkPolicy -}}
{{- $name := include "ascend-store.name" . -}}
{{- if $policy.enabled }}
{{- $members := list (dict "podSelector" (dict "matchLabels" (dict "ascend-store/pool" $name))) }}
{{- /* Sidecars get no policy, because it would also block the engine's ports. */}}
{{- if eq .Values.mode "daemonset" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ascend-store.metadata" (list . "node") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "ascend-store.selector" (list . "node") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- concat $members ($policy.adminFrom | default list) | toYaml | nindent 8 }}
      ports: [{port: {{ .Values.admin.port }}}]
    {{- with $policy.metricsFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ $.Values.metrics.port }}}]
    {{- end }}
    {{- if or .Values.backend.lend .Values.rdma.resource $policy.backendFrom }}
    # Mooncake and Memcache listen on arbitrary ports, so this rule opens all ports.
    - from: {{- concat $members ($policy.backendFrom | default list) | toYaml | nindent 8 }}
    {{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ascend-store.metadata" (list . "stores") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {ascend-store/pool: {{ $name }}}
    matchExpressions:
      - {key: ascend-store/role, operator: In, values: [backend, fleet, master, owner]}
  policyTypes: [Ingress]
  ingress:
    - from: {{- concat $members ($policy.backendFrom | default list) | toYaml | nindent 8 }}
{{- end }}
