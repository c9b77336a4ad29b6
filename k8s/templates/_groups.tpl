{{/*
A pool whose workers each span several pods. Takes what `stanchion.service` takes. There is one
StatefulSet for each place in a group, and the pods with one index form a group.
*/}}
{{- define "stanchion.groups" -}}
{{- $id := list .root .component }}
{{- $name := printf "%s-%s" (include "stanchion.name" .root) .component }}
{{- $numPods := int .values.podsPerGroup }}
{{- if .values.autoscaling }}
{{- fail (printf "The pool %s has podsPerGroup, so it cannot have autoscaling" .values.name) }}
{{- end }}
{{- if gt (len (printf "%s-h%d" $name $numPods)) 52 }}
{{- fail (printf "%s-h0 is too long for a StatefulSet; shorten the release's or the pool's name" $name) }}
{{- end }}
{{- range $host := until $numPods }}
{{- $ownAddress := dict "fieldRef" (dict "fieldPath" "status.podIP") }}
{{- $firstPod := printf "%s-h0-$(GROUP_INDEX).%s" $name $name }}
{{- $env := dict "STANCHION_NNODES" $numPods "STANCHION_NODE_RANK" (toString $host) "STANCHION_MASTER_ADDR" (eq $host 0 | ternary $ownAddress $firstPod) }}
{{- $_ := set $env "GROUP_INDEX" (dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']")) }}
{{- $part := dict "groups" $.component "component" (printf "%s-h%d" $.component $host) "env" (merge $env $.env) }}
{{- include "stanchion.service" (merge $part (omit $ "component" "env")) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # no pod is ready until its group has met
  selector:
    {{- include "stanchion.releaseLabels" .root | nindent 4 }}
    stanchion/groups: {{ .component }}
{{- if .root.Values.networkPolicy.enabled }}
---
# Every port, since gloo, NCCL and HCCL choose their own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stanchion.releaseLabels" .root | nindent 6 }}
      stanchion/groups: {{ .component }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "stanchion.releaseLabels" .root | nindent 14 }}
              stanchion/groups: {{ .component }}
{{- end }}
{{- end }}
