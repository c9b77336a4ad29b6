{{- if not .Values.nats.urlSecret }}
{{- $password := include "stanchion.password" (list . "nats") }}
{{- $config := list "port: 4222" (printf "authorization {user: stanchion, password: %q}" $password) }}
{{- include "stanchion.bundled" (dict "root" . "name" "nats" "port" 4222 "user" "stanchion" "password" $password "config" $config "command" (list "nats-server" "--config")) }}
{{- end }}
