{{- $name := include "ascend-store.name" . -}}
{{- $host := include "ascend-store.host" (list . "admin") -}}
{{- $hosts := list (printf "%s-admin" $name) (trimSuffix ".svc" $host) $host (printf "%s.cluster.local" $host) -}}
{{- $hosts = concat $hosts (list "localhost") (.Values.admin.tls.dnsNames | default list) -}}
{{- $generated := include "ascend-store.generated" . -}}
{{- if contains $generated (include "ascend-store.nodeVolumes" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "ascend-store.metadata" (list . "generated") | nindent 2 }}
# If Helm cannot look up the existing Secret, it generates new values. The Secret is immutable so
# that the cluster rejects them, instead of changing the passwords under the running Pods. Keys
# cannot be added later either, so every key is generated at install.
immutable: true
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $generated }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA (printf "%s CA" $name) 3650 }}
  {{- $cert := genSignedCert (printf "%s-admin" $name) (list "127.0.0.1") $hosts 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $cert.Cert }}
  tls.key: {{ b64enc $cert.Key }}
  {{- range list "admin-token" "read-token" "backend-password" "fleet-password" }}
  {{ . }}: {{ randAlphaNum 40 | b64enc | quote }}
  {{- end }}
  {{- end }}
{{- end }}
{{- with .Values.admin.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "ascend-store.metadata" (list $ "admin") | nindent 2 }}
spec:
  secretName: {{ include "ascend-store.tlsSecret" $ }}
  issuerRef: {{- toYaml . | nindent 4 }}
  dnsNames: {{- toYaml $hosts | nindent 4 }}
  usages: [server auth, digital signature, key encipherment]
{{- end }}
