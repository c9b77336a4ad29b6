{{- if not .Values.redis.urlSecret }}
{{- $password := include "stanchion.password" (list . "redis") }}
{{- /* All that it holds can be computed or sent again, so it saves nothing and may evict anything. */}}
{{- $config := list "port 6379" (printf "requirepass %q" $password) "save \"\"" (printf "maxmemory %s" .Values.redis.maxMemory) "maxmemory-policy allkeys-lru" }}
{{- include "stanchion.bundled" (dict "root" . "name" "redis" "port" 6379 "user" "default" "password" $password "config" $config "command" (list "redis-server")) }}
{{- end }}
