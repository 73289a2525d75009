{{- /* What the schema cannot say, or cannot say clearly. */ -}}
{{- $backend := .Values.backend -}}
{{- $_ := include "ascend-store.image" . -}}
{{- if and $backend.url (ne $backend.type "none") -}}
{{- fail "give backend.type for the chart to deploy one, or backend.url for one that is running, and not both" -}}
{{- end -}}
{{- range $name := list "backend" "fleet" -}}
{{- if regexMatch "://[^/?@]*:[^@]+@" (get $.Values $name).url -}}
{{- fail (printf "%s.url has a password, which anyone who can read Pods would see: put it in a Secret, name that in %s.password, and write a user as USER:@HOST" $name $name) -}}
{{- end -}}
{{- end -}}
{{- if and $backend.lend (not (regexMatch "^(mooncake|memcache)" ($backend.url | default $backend.type))) -}}
{{- fail "backend.lend is for Mooncake and Memcache alone" -}}
{{- end -}}
{{- if and (eq $backend.type "mooncake") (not $backend.mooncake.owners.replicas) (not $backend.lend) -}}
{{- fail "Mooncake would have no memory: set backend.mooncake.owners.replicas or backend.lend" -}}
{{- end -}}
{{- if and .Values.disk.hostPath (or (not .Values.disk.size) (eq .Values.mode "sidecar")) -}}
{{- fail "disk.hostPath needs disk.size, and the mode daemonset" -}}
{{- end -}}
{{- if and .Values.admin.tls.secret .Values.admin.tls.issuerRef -}}
{{- fail "give admin.tls.secret or admin.tls.issuerRef, and not both" -}}
{{- end -}}
{{- if eq (int .Values.admin.port) (int .Values.metrics.port) -}}
{{- fail "admin.port and metrics.port must differ" -}}
{{- end -}}
{{- if and .Values.metrics.rules.enabled (not .Values.metrics.podMonitor.enabled) -}}
{{- fail "metrics.rules needs metrics.podMonitor, whose job label the rules select" -}}
{{- end -}}
