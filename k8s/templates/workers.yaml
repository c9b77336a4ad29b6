{{- $names := list }}
{{- range .Values.workers }}
{{- if has .name $names }}{{ fail (printf "Two worker pools are named %s" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- $component := printf "worker-%s" .name }}
{{- $pool := deepCopy . }}
{{- $ranksPerPod := int (.ranksPerPod | default 1) }}
{{- $podsPerGroup := int (.podsPerGroup | default 1) }}
{{- with .deviceResource | default (get (dict "cuda" "nvidia.com/gpu" "npu" "huawei.com/Ascend910") .device) }}
{{- $pool = merge $pool (dict "resources" (dict "limits" (dict . $ranksPerPod))) }}
{{- end }}
{{- $env := dict "STANCHION_MODEL" .model "STANCHION_SERVED_MODEL_NAME" (.servedModelName | default .model) "STANCHION_DEVICE" .device }}
{{- $numRanks := mul $ranksPerPod $podsPerGroup }}
{{- $numStages := int (.pipelineStages | default 1) }}
{{- if mod $numRanks $numStages }}
{{- fail (printf "The pool %s has %d ranks (ranksPerPod times podsPerGroup), which must be a multiple of pipelineStages, %d" .name $numRanks $numStages) }}
{{- end }}
{{- if gt $numRanks $numStages }}
{{- $_ := set $env "STANCHION_TENSOR_PARALLEL_SIZE" (div $numRanks $numStages) }}
{{- end }}
{{- if gt $numStages 1 }}
{{- $_ := set $env "STANCHION_PIPELINE_PARALLEL_SIZE" $numStages }}
{{- end }}
{{- if .expertParallel }}
{{- $_ := set $env "STANCHION_ENABLE_EXPERT_PARALLEL" "true" }}
{{- end }}
{{- with .speculativeConfig }}
{{- $_ := set $env "STANCHION_SPECULATIVE_CONFIG" (toJson .) }}
{{- end }}
{{- with $.Values.huggingFaceSecret }}
{{- $_ := set $env "HF_TOKEN" (dict "secretKeyRef" (dict "name" . "key" "token")) }}
{{- end }}
{{- $image := .image | default (include "stanchion.image" (list $ (printf "worker-%s" .device))) }}
{{- $service := dict "root" $ "role" "worker" "component" $component "values" $pool "env" $env "image" $image }}
{{- include (gt $podsPerGroup 1 | ternary "stanchion.groups" "stanchion.service") $service }}
{{- with .autoscaling }}
{{- if not $.Values.monitoring.enabled }}{{ fail "A pool with autoscaling needs monitoring.enabled" }}{{ end }}
{{- $series := printf "{namespace=%q, job=\"%s-metrics\", model_name=%q}" $.Release.Namespace (include "stanchion.name" $) (include "stanchion.modelName" (list $ $pool)) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "stanchion.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "stanchion.name" $ }}-{{ $component }}
  # Never zero: with no worker, the gateways do not know the model and queue nothing for it.
  minReplicaCount: {{ max 1 (dig "replicas" 1 $pool) }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "A pool with autoscaling needs monitoring.prometheusUrl" $.Values.monitoring.prometheusUrl | quote }}
        # Running sequences count too, or a pool that had just caught up would shrink again.
        # Every gateway reports the whole fleet's, hence max.
        query: {{ printf "max(vllm:num_requests_waiting%s + vllm:num_requests_running%s)" $series $series | quote }}
        threshold: {{ quote .sequencesPerWorker }}
{{- end }}
{{- end }}
