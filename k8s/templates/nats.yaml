{{- if not .Values.nats.urlSecret }}
{{- $password := include "stanchion.password" (list . "nats") }}
{{- $config := list "port: 4222" (printf "authorization {user: stanchion, password: %q}" $password) }}
{{- $storage := .Values.nats.storage }}
{{- $folder := ternary "/var/tmp/nats" "" $storage.enabled }}
{{- if $folder }}
{{- $config = append $config (printf "jetstream {store_dir: %q}" $folder) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "stanchion.metadata" (list . "nats") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep} # it holds accepted batches
spec:
  accessModes: [ReadWriteOnce]
  {{- with $storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $storage.size }}}
---
{{- end }}
{{ include "stanchion.bundled" (dict "folder" $folder "root" . "name" "nats" "port" 4222 "user" "stanchion" "password" $password "config" $config "command" (list "nats-server" "--config")) }}
{{- end }}
