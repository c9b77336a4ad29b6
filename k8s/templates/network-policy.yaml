{{- if .Values.networkPolicy.enabled }}
# Selecting every pod of the release closes them all. Each rule then opens one kind of port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stanchion.metadata" (list . "network") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stanchion.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: nats}, {port: redis}]
      from:
        - podSelector:
            matchLabels:
              {{- include "stanchion.serviceLabels" . | nindent 14 }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: probes}]
      from: {{ toJson . }}
    {{- end }}
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels:
              {{- include "stanchion.selector" (list $ "test") | nindent 14 }}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
{{- end }}
