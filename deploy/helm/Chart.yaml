apiVersion: v2
name: kvpool
description: A KV-cache pool for LLM serving
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
