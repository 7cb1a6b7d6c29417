# kubegate without its namespace. The chart renders the same objects.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: kubegate}
resources:
  - rbac.yaml
  - background-rbac.yaml
  - viewer-rbac.yaml
  - ttl-guard.yaml
  - deployment.yaml
  - services.yaml
