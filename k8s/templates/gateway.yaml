{{- $env := include "stanchion.apiKeyVariable" . | fromYaml | merge (dict "STANCHION_PORT" 8000) }}
{{- include "stanchion.service" (dict "root" . "role" "gateway" "component" "gateway" "values" .Values.gateway "env" $env "image" (include "stanchion.image" (list . "gateway"))) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stanchion.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "stanchion.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- with .Values.apiKeys }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "stanchion.metadata" (list $ "api") | nindent 2 }}
data:
  keys: {{ join "," . | b64enc }}
{{- end }}
