{{- $models := list }}
{{- range .Values.workers }}
{{- if or .autoscaling (dig "replicas" 1 .) }}{{ $models = append $models (.servedModelName | default .model) }}{{ end }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "stanchion.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "stanchion.pod" (list . .Values.gateway) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "stanchion.image" (list . "gateway") | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c, {{ .Files.Get "files/smoke_test.py" | quote }}]
      args: {{ prepend (uniq $models) (printf "%s-gateway:%v" (include "stanchion.name" .) .Values.service.port) | toJson }}
      {{- with include "stanchion.apiKeyVariable" . | fromYaml }}
      env:
        {{- include "stanchion.env" . | trim | nindent 8 }}
      {{- end }}
      {{- include "stanchion.containerSecurity" . | nindent 6 }}
