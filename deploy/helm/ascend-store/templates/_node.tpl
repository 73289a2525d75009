{{/*
The pool's size in MiB. 512 MiB is for the node's processes, 1/2048 of the disk for its index,
and 5% for the memory's index and the page tables.
*/}}
{{- define "ascend-store.poolMiB" -}}
{{- $disk := div (include "ascend-store.bytes" .Values.disk.size) 2048 -}}
{{- $reserved := add 536870912 $disk (include "ascend-store.bytes" .Values.backend.lend) -}}
{{ include "ascend-store.share" (list "node.memory" .Values.node.memory $reserved 95) }}
{{- end }}

{{/*
A folder that the kubelet makes for a host path is root's alone, whatever fsGroup says. One that it
makes for a subPath gets the mode of the volume, here 1777. So no container has to be root, none
sees the rest of the volume, and it does not matter whether the node or an engine comes first.
*/}}
{{- define "ascend-store.folder" -}}
ascend-store/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Takes (list $ NAME HOST_PATH). */}}
{{- define "ascend-store.volume" -}}
- name: {{ index . 1 }}
  {{- if eq (first .).Values.mode "sidecar" }}
  emptyDir: {}
  {{- else }}
  hostPath: {path: {{ last . | quote }}, type: Directory}
  {{- end }}
{{- end }}

{{- define "ascend-store.nodeVolumes" -}}
{{ include "ascend-store.volume" (list . "ascend-store" .Values.hostPath) }}
{{- if .Values.disk.size }}
{{ include "ascend-store.volume" (list . "ascend-store-disk" (.Values.disk.hostPath | default .Values.hostPath)) }}
{{- end }}
- name: ascend-store-tmp
  emptyDir: {}
- name: ascend-store-secrets
  projected:
    sources:
      - secret:
          name: {{ include "ascend-store.tlsSecret" . | quote }}
          items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
      - secret:
          name: {{ include "ascend-store.tokenSecret" . | quote }}
          items:
            - {key: {{ include "ascend-store.adminKey" . | quote }}, path: admin-token}
            {{- with .Values.admin.tokens.readKey }}
            - {key: {{ $.Values.admin.tokens.secret | empty | ternary "read-token" . | quote }}, path: read-token}
            {{- end }}
      {{- include "ascend-store.password" (list . "backend") | nindent 6 }}
      {{- include "ascend-store.password" (list . "fleet") | nindent 6 }}
{{- with .Values.node.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "ascend-store.adminKey" -}}
{{ .Values.admin.tokens.secret | empty | ternary "admin-token" .Values.admin.tokens.adminKey }}
{{- end }}

{{- define "ascend-store.nodeContainer" -}}
{{- $node := .Values.node -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- $folder := include "ascend-store.folder" . -}}
{{- $limits := merge (include "ascend-store.rdma" . | fromJson) $node.limits -}}
- name: ascend-store
  {{- include "ascend-store.image" . | nindent 2 }}
  command: [ascend-store, serve]
  env:
    - {name: HOME, value: /tmp}
    - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
    - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - name: ASCEND_STORE_NODE_NAME
      valueFrom: {fieldRef: {fieldPath: {{ ternary "metadata.name" "spec.nodeName" $isSidecar }}}}
    - {name: ASCEND_STORE_DIR, value: /run/ascend-store}
    - {name: ASCEND_STORE_MEMORY, value: {{ include "ascend-store.poolMiB" . }}MiB}
    {{- with .Values.disk.size }}
    - {name: ASCEND_STORE_DISK, value: /var/cache/ascend-store/private}
    - {name: ASCEND_STORE_DISK_SIZE, value: {{ . }}}
    {{- end }}
    {{- with include "ascend-store.url" (list . "backend") }}
    - {name: ASCEND_STORE_BACKEND, value: {{ quote . }}}
    - {name: ASCEND_STORE_BACKEND_MEMORY, value: {{ $.Values.backend.lend | default "0" | quote }}}
    {{- end }}
    {{- with include "ascend-store.url" (list . "fleet") }}
    - {name: ASCEND_STORE_FLEET, value: {{ quote . }}}
    {{- end }}
    - {name: ASCEND_STORE_GRACE_PERIOD, value: {{ $node.gracePeriodSeconds }}s}
    - {name: ASCEND_STORE_LOG_FORMAT, value: {{ $node.logFormat }}}
    - {name: ASCEND_STORE_METRICS, value: "{{ $node.listenOn }}:{{ .Values.metrics.port }}"}
    - {name: ASCEND_STORE_ADMIN, value: "{{ $node.listenOn }}:{{ .Values.admin.port }}"}
    - {name: ASCEND_STORE_ADMIN_DIR, value: /var/lib/ascend-store/private}
    - {name: ASCEND_STORE_ADMIN_CERT, value: /etc/ascend-store/tls.crt}
    - {name: ASCEND_STORE_ADMIN_KEY, value: /etc/ascend-store/tls.key}
    - {name: ASCEND_STORE_ADMIN_TOKEN_FILE, value: /etc/ascend-store/admin-token}
    {{- if .Values.admin.tokens.readKey }}
    - {name: ASCEND_STORE_ADMIN_READ_TOKEN_FILE, value: /etc/ascend-store/read-token}
    {{- end }}
    {{- with $node.env }}{{ toYaml . | nindent 4 }}{{ end }}
  ports:
    - {name: pool-admin, containerPort: {{ .Values.admin.port }}}
    - {name: pool-metrics, containerPort: {{ .Values.metrics.port }}}
  volumeMounts:
    - {name: ascend-store, mountPath: /run/ascend-store, subPath: {{ $folder }}/pool}
    - {name: ascend-store, mountPath: /var/lib/ascend-store, subPath: {{ $folder }}/rules}
    {{- if .Values.disk.size }}
    - {name: ascend-store-disk, mountPath: /var/cache/ascend-store, subPath: {{ $folder }}/disk}
    {{- end }}
    - {name: ascend-store-secrets, mountPath: /etc/ascend-store, readOnly: true}
    - {name: ascend-store-tmp, mountPath: /tmp}
    {{- with $node.volumeMounts }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- include "ascend-store.resources" (list $node $limits) | nindent 2 }}
  {{- include "ascend-store.securityContext" . | nindent 2 }}
  livenessProbe:
    httpGet: {path: /healthz, port: {{ .Values.metrics.port }}}
    initialDelaySeconds: 30
    timeoutSeconds: 6
    failureThreshold: 6
  {{- if $isSidecar }}
  {{- /* No other probe: the engine would wait for it, and leave its Service with it. */}}
  restartPolicy: Always
  {{- else }}
  readinessProbe:
    httpGet: {path: /readyz, port: {{ .Values.metrics.port }}}
    periodSeconds: 5
    timeoutSeconds: 6
  lifecycle:
    {{- /* Unlike SIGTERM, this goes on serving hits while it writes. */}}
    preStop: {exec: {command: [ascend-store, drain]}}
  {{- end }}
{{- end }}

{{/* What an engine's Pod template needs, as a strategic merge patch. */}}
{{- define "ascend-store.join" -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- if $isSidecar -}}
metadata:
  labels: {{- include "ascend-store.selector" (list . "node") | nindent 4 }}
{{ end -}}
spec:
  securityContext:
    supplementalGroups: [{{ int64 .Values.group }}]
  containers:
    - name: {{ .Values.engineContainer | quote }}
      env:
        - {name: ASCEND_STORE_DIR, value: /run/ascend-store}
        - {name: ASCEND_STORE_AUTOSTART, value: "false"}
      volumeMounts:
        - name: ascend-store
          mountPath: /run/ascend-store
          subPath: {{ include "ascend-store.folder" . }}/pool
          readOnly: true
  {{- if $isSidecar }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  initContainers: {{- include "ascend-store.nodeContainer" . | nindent 4 }}
  volumes: {{- include "ascend-store.nodeVolumes" . | nindent 4 }}
  {{- else }}
  volumes: {{- include "ascend-store.volume" (list . "ascend-store" .Values.hostPath) | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "ascend-store.patch" -}}
spec:
  template: {{- regexReplaceAll "\n\\s*\n" (include "ascend-store.join" .) "\n" | trim | nindent 4 }}
{{- end }}
