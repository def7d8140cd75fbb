apiVersion: v2
name: stagemesh
description: An OpenAI-compatible server for any-to-any models, with a Deployment for each stage
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
