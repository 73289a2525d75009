{{- /*
Returns the Pod spec of a Redis server. Takes (list $ "backend") or (list $ "fleet"). The two are
separate servers, so that engines can get access to the backend without access to the fleet.
*/ -}}
{{- define "ascend-store.redisSpec" -}}
{{- $ := first . -}}
{{- $redis := (get $.Values (last .)).redis -}}
containers:
  - name: redis
    image: {{ $.Values.redisImage | quote }}
    command:
      - sh
      - -ec
      # Pass only the password's hash, so that it needs no escaping and does not appear in `ps`.
      - |
        password=$(tr -d '\r\n' < /etc/ascend-store/{{ last . }}-password)
        password=${password#"$(printf '\357\273\277')"}
        hash=$(printf %s "${password:?the Secret has no password}" | sha256sum)
        exec valkey-server --user default on "#${hash%% *}" '~*' '&*' +@all "$@"
      - sh
    args:
      - --save
      - ""
      {{- if eq (last .) "backend" }}
      - --maxmemory
      - {{ include "ascend-store.share" (list "backend.redis.memory" $redis.memory 268435456 80) }}mb
      {{- end }}
    ports:
      - {name: redis, containerPort: 6379}
    readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 5}
    volumeMounts:
      - {name: password, mountPath: /etc/ascend-store, readOnly: true}
    {{- include "ascend-store.resources" (list $redis dict) | nindent 4 }}
    {{- include "ascend-store.securityContext" $ | nindent 4 }}
volumes:
  - name: password
    projected:
      sources: {{- include "ascend-store.password" . | nindent 8 }}
{{- end }}
{{- range $role := list "backend" "fleet" }}
{{- $store := get $.Values $role }}
{{- if and (eq $store.type "redis") (not $store.url) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ascend-store.metadata" (list $ $role) | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "ascend-store.selector" (list $ $role) | nindent 6 }}
  template: {{- include "ascend-store.pod" (list $ $role $store.redis.pod (include "ascend-store.redisSpec" (list $ $role))) | nindent 4 }}
---
{{ include "ascend-store.service" (list $ $role 6379) }}
{{- end }}
{{- end }}
