apiVersion: v2
name: lorafleet
description: Serve thousands of LoRA adapters on one base model, behind one endpoint
type: application
version: 0.1.0
appVersion: 0.1.0
