apiVersion: apps/v1
kind: Deployment
metadata: {name: tagged}
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec: {containers: [{name: app, image: "app:1"}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: untagged}
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec: {containers: [{name: app, image: app}]}
---
{apiVersion: v1, kind: Service, metadata: {name: inner}, spec: {ports: [{port: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: outer}, spec: {type: NodePort, ports: [{port: 80}]}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: plain}, data: {a: b}}
