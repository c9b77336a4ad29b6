{{- if not .Values.nats.urlSecret }}
{{- $password := include "stanchion.password" (list . "nats") }}
{{- $config := list "port: 4222" (printf "authorization {user: stanchion, password: %q}" $password) }}
{{- $storage := .Values.nats.storage }}
{{- $folder := ternary "/var/tmp/nats" "" $storage.enabled }}
{{- if $folder }}
{{- /* NATS must reach its own limit before the disk's, and up to half of its files may be deleted data. */}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $limit := mulf 0.5 (regexFind "^[0-9.]+" $storage.size) (get $units (regexFind "[A-Za-z]*$" $storage.size)) | int64 }}
{{- $config = append $config (printf "jetstream {store_dir: %q, max_file_store: %d, sync_interval: always}" $folder $limit) }}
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
