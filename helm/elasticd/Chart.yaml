apiVersion: v2
name: elasticd
description: Runs one fault-tolerant, elastic training job under elasticd
version: 0.1.0
# The Job's successPolicy is on by default from this version.
kubeVersion: ">=1.31.0-0"
