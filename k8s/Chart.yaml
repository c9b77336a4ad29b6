apiVersion: v2
name: stanchion
description: An OpenAI-compatible LLM inference server that stays up
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0" # for a preStop hook that sleeps
