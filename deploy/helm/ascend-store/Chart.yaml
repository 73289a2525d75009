apiVersion: v2
name: ascend-store
description: A KV-cache pool for LLM serving, with a node on every host.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
